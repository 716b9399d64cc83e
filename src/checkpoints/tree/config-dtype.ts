import type { CastDType } from '../../weights/tensors/cast.js'
import type { Companions } from './manifest.js'

const TORCH_NAMES: Record<CastDType, string> = { BF16: 'bfloat16', F16: 'float16', F32: 'float32' }
const DTYPE_KEY = /("(?:torch_)?dtype"\s*:\s*")b?float(?:16|32|64)"/g

export const isConfig = (name: string): boolean => /(^|\/)config\.json$/.test(name)

/** Transformers loads weights in the dtype that the config names. No other byte changes. */
export function castConfigs(files: Companions, dtype: CastDType): Map<string, Uint8Array> {
  const cast = (bytes: Uint8Array): Uint8Array => {
    const text = Buffer.from(bytes).toString('latin1')
    return new Uint8Array(Buffer.from(text.replace(DTYPE_KEY, `$1${TORCH_NAMES[dtype]}"`), 'latin1'))
  }
  return new Map([...files].map(([name, bytes]) => [name, isConfig(name) ? cast(bytes) : bytes]))
}
