// What the benchmark keeps in .cache/: its Python environment and its training steps. Each is made when missing.
import { execFileSync } from 'node:child_process'
import { existsSync, rmSync, writeFileSync } from 'node:fs'
import { join, resolve } from 'node:path'

const VENV = '.cache/bench-venv'
/** Data folders go here and not in the temporary folder, which may be in memory. */
export const SCRATCH = resolve(`.cache/bench-scratch-${process.pid}`)
process.on('exit', () => rmSync(SCRATCH, { recursive: true, force: true, maxRetries: 3 }))

/** By dtype and learning rate: how many consecutive steps are saved. */
const WORKLOADS = { 'bf16-1e-6': 10, 'bf16-2e-5': 6, 'f32-2e-5': 6 }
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
  if (!files.every((file) => existsSync(file))) {
    run(python, 'bench/make_steps.py', folder, '--dtype', dtype, '--lr', rate.join('-'), '--steps', `${files.length}`)
  }
  return files
}
