// Compiles the AssemblyScript kernel into a TypeScript module, so that the package needs no file I/O to load it.
import { renameSync, writeFileSync } from 'node:fs'
import { fileURLToPath } from 'node:url'
import { main as compile } from 'assemblyscript/asc'

const folder = fileURLToPath(new URL('../src/weights/kernel/', import.meta.url))
const target = `${folder}wasm.generated.ts`

const { error } = await compile(
  [
    ...['assembly/index.ts', '--baseDir', folder, '--outFile', 'kernel.wasm', '--enable', 'simd'],
    ...[
      '-O3',
      '--disableWarning',
      '112',
      '--runtime',
      'stub',
      '--noAssert',
      '--use',
      'abort=',
      '--initialMemory',
      '256',
    ],
  ],
  {
    stderr: process.stderr,
    writeFile(_name, wasm) {
      const base64 = Buffer.from(wasm).toString('base64')
      writeFileSync(
        `${target}.partial`,
        `// Written by scripts/build-kernel.mjs.\nexport const KERNEL_BASE64: string = '${base64}'\n`,
      )
      renameSync(`${target}.partial`, target)
    },
  },
)
if (error) {
  console.error(`The kernel did not compile: ${error.message}`)
  process.exitCode = 1
}
