// The results as the Markdown tables of docs/performance.md. What was not measured is left out.
import { LINKS, type Link } from './network.js'
import {
  CASES,
  type Case,
  figure,
  type Key,
  median,
  quantile,
  type Results,
  type Sample,
  SYSTEMS,
  spread,
} from './results.js'

function table(header: string[], rows: string[][]): string {
  return [header, header.map(() => '---'), ...rows].map((cells) => `| ${cells.join(' | ')} |`).join('\n')
}

function targets(results: Results): string[][] {
  const all = (key: Key, field: keyof Sample): number[] => results[key]?.flatMap((sample) => sample[field] ?? []) ?? []
  const mid = (key: Key, field: keyof Sample = 'ms'): number => median(all(key, field))
  const most = (key: Key, field: keyof Sample): number => quantile(all(key, field), 1)
  const row = (measure: string, bound: '≤' | '≥', target: number, value: number, unit = ''): string[][] => {
    const met = bound === '≤' ? value <= target : value >= target
    if (!Number.isFinite(value + target)) return []
    return [[measure, `${bound} ${figure(target)}${unit}`, `${figure(value)}${unit}`, met ? 'yes' : '**no**']]
  }
  const against = (name: Case, link: Link, peers: (typeof SYSTEMS)[number][], field: keyof Sample = 'ms'): number =>
    mid(`${name} weightsync ${link}`, field) / Math.min(...peers.map((peer) => mid(`${name} ${peer} ${link}`, field)))
  const sparse = (name: Case, size: string): string[][] => {
    const measure = `Sparse bf16 step of ${size}, module to module, on loopback, against XOR + zstd + XXH3`
    return row(measure, '≤', 0.8, against(name, 'loopback', ['xor-zstd']))
  }
  const blocked = (name: Case, size: string): string[][] => {
    const key: Key = `${name} weightsync-async loopback`
    const measure = `The trainer's wait in \`async_publish\` for ${size}, in plain copies of the model`
    return row(measure, '≤', 3, mid(key, 'publishMs') / mid(key, 'copyMs'))
  }
  const threads = (name: Case, kind: string): string[][] => {
    const speed = mid(`${name} one-thread loopback`) / mid(`${name} two-threads loopback`)
    return row(`A publisher alone, two threads against one, on a ${kind} step`, '≥', 1.6, speed, '×')
  }
  const bytes = (name: Case, target: number, link: Link = 'loopback'): string[][] =>
    row(`Bytes of a ${name} step, against XOR + zstd`, '≤', target, against(name, link, ['xor-zstd'], 'bytes'))
  const memory = (name: Case, times: number): string[][] => {
    const key: Key = `${name} library loopback`
    const measure = `Peak memory of a follower that embeds a node, ${name} (${times} × the model + 200 MB)`
    return row(measure, '≤', (times * mid(key, 'modelBytes')) / 1e6 + 200, most(key, 'peakBytes') / 1e6, ' MB')
  }
  const dense = against('f32-2e-5', '1gbit', ['xor-zstd', 'gloo'])
  const far = 100 / against('gigabyte', '1gbit-100ms', ['socket'])
  const joiner = against('gigabyte', '1gbit', ['rsync-whole'])
  const scale = mid('ten-times weightsync loopback') / mid('bf16-3e-6 weightsync loopback')
  const snapshot = (100 * mid('join library 100mbit', 'bytes')) / mid('join library 100mbit', 'modelBytes')
  const trips = mid('tiny library loopback') / mid('echo library loopback')
  const pause = (100 * mid('bf16-3e-6 library loopback', 'lockMs')) / mid('bf16-3e-6 library loopback')
  const stall = Math.max(...(Object.keys(results) as Key[]).map((key) => most(key, 'stallMs')).filter(Number.isFinite))
  return [
    sparse('bf16-3e-6', '269 MB'),
    sparse('ten-times', '2.7 GB'),
    blocked('bf16-3e-6', '269 MB'),
    blocked('ten-times', '2.7 GB'),
    row('Dense f32 step at 1 Gbit/s, against the better of gloo and XOR + zstd', '≤', 0.9, dense),
    row('A whole copy at 1 Gbit/s with 100 ms of round trip, against a bare socket', '≥', 80, far, '%'),
    row('A joiner of a 1.08 GB bf16 model at 1 Gbit/s, against whole-file rsync', '≤', 1, joiner),
    threads('bf16-3e-6', 'sparse'),
    threads('f32-2e-5', 'dense'),
    row('Time for ten times the model', '≤', 11, scale, '×'),
    bytes('bf16-3e-6', 0.5),
    bytes('bf16-2e-5', 0.5),
    bytes('f32-2e-5', 0.9, '1gbit'),
    row('Bytes of a bf16 snapshot at 100 Mbit/s, against raw', '≤', 70, snapshot, '%'),
    row('Readers of an embedded node blocked, of the time of a sparse step', '≤', 10, pause, '%'),
    row('Longest event-loop stall of an embedding process, outside the lock', '≤', 50, stall, ' ms'),
    memory('bf16-3e-6', 1.25),
    memory('f32-2e-5', 2.2),
    row('A tiny update, publish to ack, in round trips of a bare libp2p stream', '≤', 5, trips),
  ].flat()
}

export function report(results: Results): string {
  const times: string[][] = []
  const details: string[][] = []
  for (const name of CASES) {
    for (const system of SYSTEMS) {
      const byLink = LINKS.map((link) => results[`${name} ${system} ${link}`] ?? [])
      const [local, fast, , far] = byLink
      const of = (samples: Sample[], field: keyof Sample, unit = 1): number[] =>
        samples.flatMap((sample) => sample[field] ?? []).map((value) => value / unit)
      if (byLink.flat().length === 0) continue
      const sent = [of([...local, ...fast], 'bytes', 1e6), of([...fast, ...far], 'wireBytes', 1e6)].find(
        (values) => values.length > 0,
      )
      const runs = byLink.map((samples) => samples.length).join(', ')
      const sentText = sent ? figure(median(sent)) : ''
      times.push([name, system, sentText, ...byLink.map((samples) => spread(of(samples, 'ms'))), runs])
      const parts = (['publishMs', 'copyMs', 'lockMs', 'stallMs'] as const).map((field) => spread(of(local, field)))
      if (parts.some(Boolean)) details.push([name, system, ...parts])
    }
  }
  return [
    table(['Measure', 'Target', 'Measured', 'Met'], targets(results)),
    table(['Case', 'System', 'MB sent', ...LINKS.map((link) => `${link}, ms`), 'Runs'], times),
    table(['Case', 'System', 'Trainer blocked, ms', 'Plain copy, ms', 'Lock, ms', 'Longest stall, ms'], details),
  ].join('\n\n')
}
