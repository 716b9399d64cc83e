import { quote, WeightSyncError } from '../../errors.js'

const MAX_NAME_BYTES = 512

export function isName(name: unknown): name is string {
  return typeof name === 'string' && name !== '' && !/\p{Cs}/u.test(name) && Buffer.byteLength(name) <= MAX_NAME_BYTES
}

export function checkName(name: string, what: 'model' | 'pin'): void {
  if (isName(name)) return
  throw new WeightSyncError(
    'bad_argument',
    `${quote(String(name))} cannot name a ${what}. Use text that is not empty, of at most ${MAX_NAME_BYTES} bytes.`,
  )
}
