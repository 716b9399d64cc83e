// The table of actions, and the targets that are read from it, as Markdown.
import { row, type Target, table } from '../speed/report.js'
import { figure, median, type Results } from '../speed/results.js'
import { CASES, keyOf } from './measure.js'
import { INTERFACES } from './member.js'

export const isAction = (key: string): boolean => key.startsWith('actions/')

const sizeOf = (bytes: number): string =>
  bytes < 2 ** 19 ? `${figure(bytes / 2 ** 10)} KiB` : `${Math.round(bytes / 2 ** 20)} MiB`

export function reportActions(results: Results): string {
  const measured = CASES.flatMap((each) => {
    const samples = results[keyOf(each)]
    if (!samples) return []
    const [times, limits, stalls] = (['ms', 'limitMs', 'stallMs'] as const).map((field) =>
      samples.flatMap((sample) => sample[field] ?? []),
    )
    const [{ modelBytes = 0 }] = samples
    const [ms, limitMs] = [median(times), median(limits)]
    return { ...each, ms, limitMs, ratio: ms / limitMs, modelBytes, stallMs: Math.max(0, ...stalls) }
  })
  const shown = measured.map((each) => {
    const tenth = measured.find(
      ({ action, through, size, modelBytes }) =>
        action === each.action &&
        through === each.through &&
        size === 'tenth' &&
        Math.abs(each.modelBytes / modelBytes - 10) < 0.1,
    )
    return { ...each, growth: tenth ? each.ms / tenth.ms : 0 }
  })
  if (shown.length === 0) return ''

  const ratio = (action: string, size = 'large'): number =>
    shown.find((each) => each.action === action && each.size === size)?.ratio ?? Number.NaN
  const worst = (field: 'stallMs' | 'growth'): [string, number] => {
    const found = shown.reduce((a, b) => (b[field] > a[field] ? b : a))
    return found[field] ? [` (${found.action}, ${found.through})`, found[field]] : ['', Number.NaN]
  }
  const [[stalling, stall], [growing, growth]] = [worst('stallMs'), worst('growth')]
  const targets: Target[] = [
    [
      "A first version, from a file into a follower's mirror, against a synced copy and a transfer",
      2,
      ratio('first-mirror'),
    ],
    ['A joiner at 1 Gbit/s, against whole-file rsync', 0.8, ratio('join-1gbit')],
    ['A dense f32 step at 1 Gbit/s, against the better of gloo and XOR + zstd', 0.8, ratio('dense-f32-1gbit')],
    ['A sparse step of a model held on disk, into a mirror, against a synced copy', 1.5, ratio('disk-step')],
    ['A tiny update, publish to ack, in round trips of a bare stream', 8, ratio('tiny-update', 'tiny')],
    ['The rate of a join over WebSockets, against TCP', { least: 80 }, 100 / ratio('join-ws'), '%'],
    [`The longest stall of a process that embeds a node${stalling}`, 50, stall, ' ms'],
    [`The time for ten times the size, at worst${growing}`, 11, growth],
  ]
  /** A line for each action, and in each interface's cell its time, its limit and their ratio. */
  const tableOf = (size: string, hasGrowth: boolean): string | [] => {
    const ofSize = shown.filter((each) => each.size === size)
    const lines = [...new Set(ofSize.map(({ action }) => action))].map((action) => {
      const rows = ofSize.filter((each) => each.action === action)
      const cells = INTERFACES.map((name) => rows.find(({ through }) => through === name)).map((each) =>
        each ? `${figure(each.ms)} / ${figure(each.limitMs)} = **${figure(each.ratio)}**` : '',
      )
      const most = Math.max(...rows.map(({ growth }) => growth))
      const isUsual = rows[0].modelBytes === ofSize[0].modelBytes
      const label = isUsual ? action : `${action}, ${sizeOf(rows[0].modelBytes)}`
      return [label, ...cells, ...(hasGrowth ? [most ? figure(most) : ''] : [])]
    })
    if (lines.length === 0) return []
    const header = [sizeOf(ofSize[0].modelBytes), ...INTERFACES, ...(hasGrowth ? ['Against a tenth'] : [])]
    return table(header, lines)
  }
  const hasLarge = shown.some(({ size }) => size === 'large')
  const tables = [hasLarge ? tableOf('large', true) : tableOf('tenth', false), tableOf('tiny', false)].flat()
  return [table(['Measure', 'Target', 'Measured', 'Met'], targets.map(row)), ...tables].join('\n\n')
}
