// Installs and builds, each only when its inputs have changed, so that a fresh clone needs one command.
import { spawnSync } from 'node:child_process'
import { createHash } from 'node:crypto'
import { chmodSync, existsSync, mkdirSync, readdirSync, readFileSync, rmSync, statSync, writeFileSync } from 'node:fs'
import { dirname, join } from 'node:path'
import { fileURLToPath } from 'node:url'

process.chdir(join(dirname(fileURLToPath(import.meta.url)), '..'))

/** @type {(command: string, args: string[], shell?: boolean) => void} */
function run(command, args, shell = false) {
  // Standard output stays free for what the caller runs next, such as `npm pack --json`.
  const { status } = spawnSync(command, args, { stdio: ['ignore', 2, 2], shell })
  if (status !== 0) process.exit(status ?? 1)
}

/** @type {(path: string) => string[]} */
function filesUnder(path) {
  if (!existsSync(path) || path.endsWith('__pycache__')) return []
  if (!statSync(path).isDirectory()) return [path]
  return readdirSync(path).flatMap((name) => filesUnder(join(path, name)))
}

/** @type {(stamp: string, inputs: string[], make: () => void) => void} */
function whenChanged(stamp, inputs, make) {
  const hash = createHash('sha256')
  for (const file of inputs.flatMap(filesUnder).sort()) hash.update(file).update(readFileSync(file))
  const digest = hash.digest('hex')
  if (existsSync(stamp) && readFileSync(stamp, 'utf8') === digest) return
  make()
  mkdirSync(dirname(stamp), { recursive: true })
  writeFileSync(stamp, digest)
}

whenChanged('node_modules/.weightsync-installed', ['package-lock.json'], () => {
  // As `prepare`, this script runs after npm's own install, unless npm is packing or linking a bare clone.
  if (process.argv.includes('--no-install') && existsSync('node_modules/typescript')) return
  // The npm that runs this script hands its flags down, such as those of `npm install -g .` and `npm pack --dry-run`.
  const here = ['--global=false', '--location=project', '--prefix=.', '--dry-run=false']
  const flags = ['--no-save', '--include=dev', '--ignore-scripts', '--loglevel=error']
  run('npm', ['install', ...here, ...flags], process.platform === 'win32')
})

const kernelInputs = ['src/weights/kernel/assembly', 'scripts/build-kernel.mjs', 'package-lock.json']
if (!existsSync('src/weights/kernel/wasm.generated.ts')) rmSync('dist/.kernel-built', { force: true })
whenChanged('dist/.kernel-built', kernelInputs, () => run(process.execPath, ['scripts/build-kernel.mjs']))

whenChanged('dist/.built', ['src', 'scripts', 'bench', 'examples', 'tsconfig.json', 'package-lock.json'], () => {
  run(process.execPath, ['node_modules/typescript/bin/tsc'])
  run(process.execPath, ['scripts/bundle.mjs'])
  chmodSync('dist/src/cli/main.js', 0o755)
})
