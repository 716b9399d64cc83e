// What a run has measured so far. It is saved after each part, and a later run adds to it.
import { existsSync, mkdirSync, readFileSync, writeFileSync } from 'node:fs'
import { dirname } from 'node:path'
import type { Link } from './network.js'

export interface Sample {
  ms: number
  /** The payload, where the system tells it. */
  bytes?: number
  wireBytes?: number
  /** How long the trainer is blocked. */
  publishMs?: number
  /** The processor time of both daemons, their background work included. */
  cpuMs?: number
  lockMs?: number
  /** The longer of the two processes'. */
  stallMs?: number
  peakBytes?: number
  modelBytes?: number
  /** For an action: the least that it needs, and what that is. */
  limitMs?: number
  limit?: string
}

/** A case, a system and a link. */
export type Key = `${string} ${string} ${Link}`
export type Results = Partial<Record<Key, Sample[]>>

export function readResults(path: string): Results {
  return existsSync(path) ? JSON.parse(readFileSync(path, 'utf8')) : {}
}

export function writeResults(path: string, results: Results): void {
  mkdirSync(dirname(path), { recursive: true })
  writeFileSync(path, JSON.stringify(results))
}

/** NaN if there are none. */
export function quantile(values: number[], share: number): number {
  const sorted = values.toSorted((a, b) => a - b)
  const at = (sorted.length - 1) * share
  return sorted[Math.floor(at)] + (sorted[Math.ceil(at)] - sorted[Math.floor(at)]) * (at % 1)
}

export const median = (values: number[]): number => quantile(values, 0.5)

export const figure = (value: number): string =>
  value.toLocaleString('en', value < 100 ? { maximumSignificantDigits: 3 } : { maximumFractionDigits: 0 })

/** The median, with the least and the greatest; of over 100 values, with the 10th and 90th percentiles. */
export function spread(values: number[]): string {
  if (values.length <= 1) return values.map(figure).join('')
  const tail = values.length > 100 ? 0.1 : 0
  return `${figure(median(values))} (${figure(quantile(values, tail))}–${figure(quantile(values, 1 - tail))})`
}
