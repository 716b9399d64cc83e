import crypto, { type KeyObject } from 'node:crypto'
import { syncBuiltinESMExports } from 'node:module'
import { LRUCache } from 'lru-cache'

/** Every member checks every notice. Within one thread the verdicts are the same, and a sixth of all the work. */
export function verifyEachSignatureOnce(): void {
  const { verify } = crypto
  const sound = new LRUCache<string, { key: KeyObject; bytes: Buffer }>({ max: 4096 })
  const once = (algorithm: null, bytes: Buffer, key: KeyObject, signature: Buffer): boolean => {
    const known = sound.get(signature.toString('latin1'))
    if (known?.key === key && known.bytes.equals(bytes)) return true
    if (!verify(algorithm, bytes, key, signature)) return false
    sound.set(signature.toString('latin1'), { key, bytes })
    return true
  }
  Object.assign(crypto, { verify: once })
  syncBuiltinESMExports()
}
