// Fails if an import points up the tables in docs/architecture.md, or if code that the simulator runs asks the machine
// for the time or for randomness.
import { readdirSync, readFileSync } from 'node:fs'
import { posix } from 'node:path'

const NODE = [
  'sinks',
  'model',
  'channels',
  'rounds',
  'upkeep',
  'publish',
  'follow',
  'transfer',
  'archive',
  'replica',
  'libp2p',
  'mesh',
  'members',
  'runtime',
]
const HISTORY = ['verify', 'working', 'content', 'store', 'folder', 'format-1', 'records']
const LAYERS = [
  'scripts/simulate/',
  'scripts/testnet/',
  'src/cli/',
  'src/daemon/',
  'src/index.',
  'src/spfc.',
  'src/node/',
  ...NODE.map((folder) => `src/node/${folder}/`),
  'src/node/daemon-api.',
  // api.ts and api-status.ts are one contract.
  'src/node/api',
  'src/streams/',
  ...HISTORY.map((folder) => `src/history/${folder}/`),
  'src/checkpoints/',
  'src/framing/',
  'src/weights/',
  'src/proxy.',
  'src/job-queue.',
  'src/match-schema.',
  'src/nearest.',
  'src/web-types.',
  'src/clock.',
  'src/errors.',
]
const WITHOUT_IO = ['src/framing/', 'src/weights/']
const IO_MODULE = /^(node:(fs|net|http|https|child_process|dgram)\b|libp2p$|@libp2p\/)/

const SIMULATED = /^src\/(node\/(?!libp2p\/|sinks\/|runtime\/system-env\.)|history\/|weights\/|job-queue\.)/
const AMBIENT = new RegExp(
  [
    /\bDate\.now\b|\bnew Date\(\)|\bperformance\.\w|\bprocess\.(hrtime|uptime|nextTick)\b/,
    /(?<![.#\w])set(Timeout|Interval|Immediate)\(|\bAbortSignal\.timeout\b|'node:(timers|perf_hooks)[^']*'/,
    /\bMath\.random\b|\bgetRandomValues\b|\brandom(Bytes|Int|UUID|Fill\w*)\b[^\n]*'node:crypto'|\bgenerateKeyPair\(/,
  ]
    .map(({ source }) => source)
    .join('|'),
  'g',
)

/** @type {(path: string) => number} */
const layerOf = (path) => LAYERS.findLastIndex((layer) => path.startsWith(layer))

const files = ['src', 'scripts/testnet', 'scripts/simulate'].flatMap((root) =>
  readdirSync(root, { recursive: true, encoding: 'utf8' })
    .filter((name) => name.endsWith('.ts'))
    .map((name) => `${root}/${name.replaceAll('\\', '/')}`),
)

/** @type {string[]} */
const faults = []
for (const file of files) {
  if (layerOf(file) < 0) faults.push(`${file} is in no layer`)
  const text = readFileSync(file, 'utf8')
  for (const [use] of SIMULATED.test(file) ? text.matchAll(AMBIENT) : [])
    faults.push(`${file} uses ${use}, and should ask its Env`)
  for (const [, target] of text.matchAll(/\b(?:from|import)\s*\(?\s*'([^']+)'/g)) {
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
