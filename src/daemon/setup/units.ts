// Sizes, durations and counts as people type them.
import { quote, WeightSyncError } from '../../errors.js'

/** The longest wait that a timer can hold: almost 25 days. */
export const MAX_TIMER_MS = 2 ** 31 - 1

const DURATIONS: [names: RegExp, milliseconds: number][] = [
  [/^(ms|msecs?|milliseconds?)$/, 1],
  [/^(s|secs?|seconds?|)$/, 1000],
  [/^(m|mins?|minutes?)$/, 60_000],
  [/^(h|hrs?|hours?)$/, 3_600_000],
  [/^(d|days?)$/, 86_400_000],
  [/^(w|weeks?)$/, 604_800_000],
]

function refuse(text: string, wanted: string): never {
  throw new WeightSyncError('bad_argument', `${quote(text)} is not ${wanted}.`)
}

/** `GB` is 10^9 bytes; `GiB`, `Gi` and `G` are 2^30. A bare number is bytes. */
export function parseSize(text: string): number {
  const [, amount, prefix, suffix] = /^(\d+(?:\.\d+)?|\.\d+)\s*(?:([kmgt])(ib?|b)?|b)?$/i.exec(text.trim()) ?? []
  const base = suffix?.toLowerCase() === 'b' ? 1000 : 1024
  const bytes = Math.round(Number(amount) * base ** (prefix ? 'kmgt'.indexOf(prefix.toLowerCase()) + 1 : 0))
  return Number.isSafeInteger(bytes) ? bytes : refuse(text, 'a size, such as 512MiB or 20GB')
}

/** Bytes a second: a size, with or without `/s`, or bits as in `100Mbit` and `1Gbps`. */
export function parseRate(text: string): number {
  const [, bits] = /^([\d.]+\s*[kKmMgGtT])(?:bits?(?:\/s)?|bps|b\/s)$/.exec(text.trim()) ?? []
  try {
    return bits ? Math.round(parseSize(`${bits}B`) / 8) : parseSize(text.trim().replace(/\/s$/, ''))
  } catch {
    return refuse(text, 'a rate, such as 50MiB/s or 400Mbit')
  }
}

/** In milliseconds. Parts add up, as in `1h30m`. A bare number is seconds. */
export function parseDuration(text: string): number {
  const wanted = 'a duration, such as 500ms, 30s, 10m, 24h or 7d'
  const typed = text.trim().toLowerCase()
  const parts = [...typed.matchAll(/(\d+(?:\.\d+)?|\.\d+)\s*([a-z]*)\s*/gy)]
  if (typed === '' || parts.map(([whole]) => whole).join('') !== typed) refuse(text, wanted)
  let total = 0
  for (const [, amount, unit] of parts) {
    const scale = DURATIONS.find(([names]) => names.test(unit))?.[1]
    if (scale === undefined || (unit === '' && parts.length > 1)) refuse(text, wanted)
    total += Number(amount) * scale
  }
  return Number.isSafeInteger(Math.round(total)) ? Math.round(total) : refuse(text, wanted)
}

/** A duration that a timer has to measure. */
export function parseTimeout(text: string): number {
  const milliseconds = parseDuration(text)
  return milliseconds <= MAX_TIMER_MS ? milliseconds : refuse(text, 'a duration of at most 24d')
}

export function parseCount(text: string, least = 1): number {
  const count = /^\d+$/.test(text.trim()) ? Number(text) : Number.NaN
  return Number.isSafeInteger(count) && count >= least ? count : refuse(text, `a whole number from ${least} up`)
}

export function parseSwitch(text: string): boolean {
  if (/^(1|true|yes|on)$/i.test(text.trim())) return true
  return /^(0|false|no|off)$/i.test(text.trim()) ? false : refuse(text, 'true or false')
}

export function parseChoice<T extends string>(text: string, choices: readonly T[]): T {
  const choice = choices.find((name) => name.toLowerCase() === text.trim().toLowerCase())
  return choice ?? refuse(text, `one of ${choices.join(', ')}`)
}

/** The two largest units, as in `1h30m`. */
export function formatDuration(milliseconds: number): string {
  if (milliseconds < 1000) return `${Math.round(milliseconds)}ms`
  if (milliseconds < 59_950) return `${Number((milliseconds / 1000).toFixed(1))}s`
  const seconds = Math.round(milliseconds / 1000)
  const counts = [seconds / 86_400, (seconds / 3600) % 24, (seconds / 60) % 60, seconds % 60].map(Math.floor)
  const first = counts.findIndex((count) => count > 0)
  return counts.map((count, unit) => (count > 0 && unit <= first + 1 ? `${count}${'dhms'[unit]}` : '')).join('')
}
