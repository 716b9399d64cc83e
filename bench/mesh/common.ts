// What the mesh benchmarks share: a model to publish, waiting, and the verdict.
import { createHash, randomFillSync } from 'node:crypto'
import { mkdtempSync, rmSync } from 'node:fs'
import { loadavg, tmpdir } from 'node:os'
import { join } from 'node:path'
import { setTimeout as delay } from 'node:timers/promises'
import type { Tensors } from '../../src/index.js'

export const MIB = 2 ** 20
export const MODEL = 'policy'

/** One F32 tensor of random bits, finite and all but incompressible, so that a copy on the wire is a whole copy. */
export function randomModel(bytes: number): Tensors {
  const bits = randomFillSync(new Uint32Array(bytes / 4))
  for (let at = 0; at < bits.length; at++) bits[at] &= ~(1 << 30)
  return new Map([['weight', { dtype: 'F32', shape: [bits.length], data: new Float32Array(bits.buffer) }]])
}

/** Changes about 1% of the elements, in place. */
export function nudge(tensors: Tensors): Tensors {
  for (const { data } of tensors.values()) {
    const bits = new Uint32Array(data.buffer, data.byteOffset, data.byteLength / 4)
    for (let left = Math.ceil(bits.length / 100); left > 0; left--)
      bits[randomBelow(bits.length)] ^= 1 + randomBelow(255)
  }
  return tensors
}

export function digestOf(tensors: Tensors): string {
  const hash = createHash('sha256')
  for (const { data } of tensors.values()) hash.update(new Uint8Array(data.buffer, data.byteOffset, data.byteLength))
  return hash.digest('hex')
}

export const randomBelow = (limit: number): number => Math.floor(Math.random() * limit)

export const median = (values: number[]): number => values.toSorted((a, b) => a - b)[values.length >> 1]

export const secondsSince = (start: number): number => Math.round((performance.now() - start) / 10) / 100

/** Removed when the process exits. */
export function scratchDir(): string {
  const dir = mkdtempSync(join(tmpdir(), 'ws-mesh-'))
  process.on('exit', () => rmSync(dir, { recursive: true, force: true, maxRetries: 5 }))
  return dir
}

export async function until(what: string, seconds: number, holds: () => Promise<boolean> | boolean): Promise<void> {
  const start = performance.now()
  while (!(await holds())) {
    if (secondsSince(start) > seconds) throw new Error(`Waited ${seconds} s in vain until ${what}.`)
    await delay(250)
  }
}

/** A line of JSON, with the load average, since times on a busy machine mean less. */
export function show(figures: object): void {
  console.log(JSON.stringify({ ...figures, load: Number(loadavg()[0].toFixed(1)) }))
}

/** Prints the verdict. A miss makes the exit code 1. */
export function check(claim: string, holds: boolean): void {
  console.log(`${holds ? 'ok  ' : 'MISS'} ${claim}`)
  if (!holds) process.exitCode = 1
}

// So that the `exit` handlers, which end children and remove what was made, run on these too.
for (const signal of ['SIGINT', 'SIGTERM'] as const) process.on(signal, () => process.exit(1))
