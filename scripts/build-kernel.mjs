// Compiles the AssemblyScript kernel into a TypeScript module, so that the package needs no file I/O to load it.
import { spawnSync } from 'node:child_process'
import { readFileSync, renameSync, rmSync, writeFileSync } from 'node:fs'
import { fileURLToPath } from 'node:url'

process.chdir(fileURLToPath(new URL('../src/weights/kernel/', import.meta.url)))

// The compiler runs as a command, because importing its types would replace Node's globals for every script here.
const compiler = fileURLToPath(import.meta.resolve('assemblyscript/bin/asc.js'))
const partial = `wasm.${process.pid}.partial`
const options = [
  ...['--outFile', partial, '-O3', '--enable', 'simd', '--noAssert', '--runtime', 'stub', '--use', 'abort='],
  // 16 MiB, which holds the buffers of assembly/memory.ts.
  ...['--initialMemory', '256'],
  // This warns of vectors that cross into JavaScript, but also fires between the kernel's own files.
  ...['--disableWarning', '112'],
]
const { status } = spawnSync(process.execPath, [compiler, 'assembly/index.ts', ...options], { stdio: ['ignore', 2, 2] })
if (status !== 0) {
  rmSync(partial, { force: true })
  process.exit(status ?? 1)
}

const base64 = readFileSync(partial).toString('base64')
writeFileSync(partial, `// Written by scripts/build-kernel.mjs.\nexport const KERNEL_BASE64: string = '${base64}'\n`)
renameSync(partial, 'wasm.generated.ts')
