import { KERNEL_BASE64 } from './wasm.generated.js'

declare const WebAssembly: {
  Module: new (bytes: Uint8Array) => object
  Instance: new (module: object) => { exports: unknown }
}

interface Kernel {
  memory: { buffer: ArrayBuffer }
  xxh3(at: number, length: number): bigint
}

let loaded: (Kernel & { heap: Uint8Array }) | undefined

export function kernel(): Kernel & { heap: Uint8Array } {
  if (loaded) return loaded
  const exports = new WebAssembly.Instance(new WebAssembly.Module(Buffer.from(KERNEL_BASE64, 'base64')))
    .exports as Kernel
  loaded = { ...exports, heap: new Uint8Array(exports.memory.buffer) }
  return loaded
}
