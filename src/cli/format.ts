import { formatDuration } from '../daemon/setup/units.js'
import { printable } from '../errors.js'

/** Aligns the columns. The first row may be a heading; `right` lists the columns that hold numbers. */
export function table(rows: (string | number)[][], right: number[] = []): string[] {
  const cells = rows.map((row) => row.map((cell) => printable(String(cell))))
  const widths = (cells[0] ?? []).map((_, at) => cells.reduce((most, row) => Math.max(most, row[at].length), 0))
  const pad = (cell: string, at: number): string =>
    right.includes(at) ? cell.padStart(widths[at]) : cell.padEnd(widths[at])
  return cells.map((row) => row.map(pad).join('  ').trimEnd())
}

export function count(number: number, noun?: string): string {
  const digits = String(number).replace(/\B(?=(\d{3})+$)/g, ',')
  return noun ? `${digits} ${noun}${number === 1 ? '' : 's'}` : digits
}

export const significant = (number: number): string => String(Number(number.toPrecision(3)))

export const percent = (part: number, whole: number): string => `${significant(whole > 0 ? (100 * part) / whole : 0)}%`

/** As in `3m ago` or `in 24h`. */
export function relativeTime(iso: string): string {
  const ahead = Date.parse(iso) - Date.now()
  const span = formatDuration(Math.max(1000, Math.round(Math.abs(ahead) / 1000) * 1000))
  return ahead > 0 ? `in ${span}` : `${span} ago`
}

/** Local time, to the second. */
export function localTime(iso: string): string {
  const time = new Date(iso)
  return new Date(time.getTime() - time.getTimezoneOffset() * 60_000).toISOString().slice(0, 19).replace('T', ' ')
}
