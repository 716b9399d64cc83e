import { quote, WeightSyncError } from '../../../errors.js'

export const ENGINE_KINDS = ['vllm', 'vllm-plugin', 'sglang'] as const

export interface EngineAddress {
  kind: (typeof ENGINE_KINDS)[number]
  /** The server's root, with no final slash. */
  url: string
  /** Left out, it gets those that `--model` names. */
  model?: string
}

/** KIND=URL, or KIND=URL#MODEL. */
export function parseEngine(text: string): EngineAddress {
  const [, given, place = '', model] = /^\s*([^=]*)=([^#]*)(?:#(.+))?$/s.exec(text) ?? []
  const kind = ENGINE_KINDS.find((each) => each === given?.toLowerCase())
  const whole = place.includes('://') ? place : `http://${place}`
  const url = URL.canParse(whole) ? new URL(whole) : undefined
  if (url?.username || url?.password || url?.search) {
    const message = 'The URL can have no password or query. Put an API key in VLLM_API_KEY or SGLANG_API_KEY.'
    throw new WeightSyncError('bad_argument', message)
  }
  if (kind && url && ['http:', 'https:'].includes(url.protocol))
    return { kind, url: url.origin + url.pathname.replace(/\/+$/, '').replace(/\/v1$/, ''), model }
  throw new WeightSyncError(
    'bad_argument',
    `${quote(text)} is not KIND=URL, such as vllm=http://127.0.0.1:8000. The kinds are ${ENGINE_KINDS.join(', ')}.`,
  )
}
