// What the benchmark keeps in .cache/: its Python environment and its training steps. Each is made when missing.
import { execFileSync } from 'node:child_process'
import { existsSync, mkdirSync, mkdtempSync, rmSync, writeFileSync } from 'node:fs'
import { join, resolve } from 'node:path'
import { loadWeights, saveWeights } from '../../src/index.js'

const VENV = '.cache/bench-venv'
/** Data folders go here and not in the temporary folder, which may be in memory. */
export const SCRATCH = resolve(`.cache/bench-scratch-${process.pid}`)
process.on('exit', () => rmSync(SCRATCH, { recursive: true, force: true, maxRetries: 3 }))

/** Runs `work` with folders that are removed afterwards. */
export async function withFolders<T>(work: (newFolder: () => string) => Promise<T>): Promise<T> {
  mkdirSync(SCRATCH, { recursive: true })
  try {
    return await work(() => mkdtempSync(join(SCRATCH, 'node')))
  } finally {
    rmSync(SCRATCH, { recursive: true })
  }
}

/** How many consecutive steps make_steps.py saves, and of what. */
const WORKLOADS = {
  'bf16-3e-6': { steps: 10, flags: '--dtype bf16 --lr 3e-6' },
  'bf16-2e-5': { steps: 6, flags: '--dtype bf16 --lr 2e-5' },
  'f32-2e-5': { steps: 6, flags: '--dtype f32 --lr 2e-5' },
  'gpt2-bf16-3e-6': { steps: 10, flags: '--dtype bf16 --lr 3e-6 --model openai-community/gpt2' },
}
export type Workload = keyof typeof WORKLOADS

export function run(command: string, ...rest: string[]): void {
  execFileSync(command, rest, { stdio: ['ignore', 2, 2] })
}

export function ownPython(requirements: string): string {
  const python = join(VENV, 'bin/python')
  const stamp = join(VENV, `installed-${requirements}`)
  if (!existsSync(stamp)) {
    run('python3', '-m', 'venv', VENV)
    run(python, '-m', 'pip', 'install', '--requirement', join('bench/speed', requirements))
    writeFileSync(stamp, '')
  }
  return python
}

export function stepFiles(workload: Workload, python: string): string[] {
  const folder = resolve('.cache/steps', workload)
  const { steps, flags } = WORKLOADS[workload]
  const files = Array.from({ length: steps }, (_, step) => join(folder, `step-0${step}.safetensors`))
  if (![...files, join(folder, 'config.json')].every((file) => existsSync(file)))
    run(python, 'bench/make_steps.py', folder, ...flags.split(' '), '--steps', `${steps}`)
  return files
}

/** Four separate copies of each tensor of a bf16 step, as one model of 1.08 GB. */
export async function gigabyteFile(python: string): Promise<string> {
  const file = resolve('.cache/steps/gigabyte.safetensors')
  if (existsSync(file)) return file
  const { tensors } = await loadWeights(stepFiles('bf16-3e-6', python)[0])
  const tiles = [0, 1, 2, 3].flatMap((tile) =>
    [...tensors].map(([name, tensor]) => [`${tile}.${name}`, { ...tensor, data: tensor.data.slice() }] as const),
  )
  await saveWeights(file, new Map(tiles))
  return file
}
