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

/** By dtype and learning rate: how many consecutive steps are saved. */
const WORKLOADS = { 'bf16-3e-6': 10, 'bf16-2e-5': 6, 'f32-2e-5': 6 }
export type Workload = keyof typeof WORKLOADS

export function run(command: string, ...rest: string[]): void {
  execFileSync(command, rest, { stdio: ['ignore', 2, 2] })
}

export function ownPython(): string {
  const python = join(VENV, 'bin/python')
  const stamp = join(VENV, 'installed')
  if (!existsSync(stamp)) {
    run('python3', '-m', 'venv', VENV)
    run(python, '-m', 'pip', 'install', '--requirement', 'bench/speed/requirements.txt')
    writeFileSync(stamp, '')
  }
  return python
}

export function stepFiles(workload: Workload, python: string): string[] {
  const folder = resolve('.cache/steps', workload)
  const files = Array.from({ length: WORKLOADS[workload] }, (_, step) => join(folder, `step-0${step}.safetensors`))
  const [dtype, ...rate] = workload.split('-')
  if (![...files, join(folder, 'config.json')].every((file) => existsSync(file))) {
    run(python, 'bench/make_steps.py', folder, '--dtype', dtype, '--lr', rate.join('-'), '--steps', `${files.length}`)
  }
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
