// Fails if an import points up the table in docs/architecture.md.
import { readdirSync, readFileSync } from 'node:fs'
import { posix } from 'node:path'

const LAYERS = [
  'scripts/testnet/',
  'src/cli/',
  'src/daemon/',
  'src/index.',
  'src/spfc.',
  'src/node/',
  'src/streams/',
  'src/history/',
  'src/checkpoints/',
  'src/framing/',
  'src/weights/',
  'src/job-queue.',
  'src/errors.',
]
const WITHOUT_IO = ['src/framing/', 'src/weights/']
const IO_MODULE = /^(node:(fs|net|http|https|child_process|dgram)\b|libp2p$|@libp2p\/)/

/** @type {(path: string) => number} */
const layerOf = (path) => LAYERS.findIndex((layer) => path.startsWith(layer))

const files = ['src', 'scripts/testnet'].flatMap((root) =>
  readdirSync(root, { recursive: true, encoding: 'utf8' })
    .filter((name) => name.endsWith('.ts'))
    .map((name) => `${root}/${name.replaceAll('\\', '/')}`),
)

/** @type {string[]} */
const faults = []
for (const file of files) {
  if (layerOf(file) < 0) faults.push(`${file} is in no layer`)
  for (const [, target] of readFileSync(file, 'utf8').matchAll(/\b(?:from|import)\s*\(?\s*'([^']+)'/g)) {
    if (target.startsWith('.')) {
      const resolved = posix.join(posix.dirname(file), target)
      if (layerOf(resolved) < layerOf(file)) faults.push(`${file} imports ${resolved}, which is not below it`)
    } else if (IO_MODULE.test(target) && WITHOUT_IO.some((layer) => file.startsWith(layer))) {
      faults.push(`${file} imports ${target}, but its layer does no I/O`)
    }
  }
}

for (const fault of faults) console.error(fault)
console.log(`Checked the imports of ${files.length} files: ${faults.length} faults.`)
process.exitCode = faults.length > 0 ? 1 : 0
