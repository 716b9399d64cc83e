// Runs one input, and judges what came of it.
import { getHeapStatistics } from 'node:v8'
import { WeightSyncError } from '../../src/errors.js'
import type { Target } from './target.js'

/** What an input may cost: a fixed part, and a part for each of its bytes. */
const MILLISECONDS = { fixed: 250, perByte: 0.01 }
const MEMORY = { fixed: 64 * 2 ** 20, perByte: 256 }

export interface Trial {
  /** The kind of result or error, without the names and numbers that vary within a kind. */
  outcome: string
  fault?: string
  milliseconds: number
}

const kindOf = (text: string): string =>
  text
    .slice(0, 400)
    .replace(/"(\\.|[^"])*("|$)/g, '"')
    .replace(/\[[^\]]*(\]|$)/g, '[]')
    .replace(/\w*\d\w*/g, '0')
    .slice(0, 120)

function memory(): number {
  const { used_heap_size, external_memory } = getHeapStatistics()
  return used_heap_size + external_memory
}

/** Any outcome but a result or a named error is a fault. No input is to blame for an `io_error`, so that is one too. */
export async function attempt(target: Target, input: Buffer): Promise<Trial> {
  try {
    const result = await target.run(Buffer.from(input))
    return { outcome: `result ${typeof result === 'string' ? kindOf(result) : ''}`, milliseconds: 0 }
  } catch (error) {
    const named = error instanceof WeightSyncError && error.code !== 'internal' && error.code !== 'io_error'
    const outcome = `${error?.code} ${kindOf(String(error?.message))}`
    return { outcome, milliseconds: 0, fault: named ? undefined : String(error?.cause?.stack ?? error?.stack ?? error) }
  }
}

/** Also judges time and memory. An excess counts only if it repeats, since a pause or a collection can feign one. */
export async function measuredAttempt(target: Target, input: Buffer, tries = 3): Promise<Trial> {
  const [start, before] = [performance.now(), memory()]
  const trial = await attempt(target, input)
  const [milliseconds, grown] = [performance.now() - start, memory() - before]
  const bytes = input.length + (target.expansion?.(input) ?? 0)
  const slow = milliseconds > MILLISECONDS.fixed + MILLISECONDS.perByte * bytes
  if (trial.fault || !(slow || grown > MEMORY.fixed + MEMORY.perByte * bytes)) return { ...trial, milliseconds }
  if (tries > 1) return measuredAttempt(target, input, tries - 1)
  const fault = `${input.length} bytes took ${Math.round(milliseconds)} ms and ${grown >> 20} MiB: ${trial.outcome}`
  return { outcome: `${slow ? 'time' : 'memory'} ${trial.outcome}`, fault, milliseconds }
}
