// The results as the Markdown tables of docs/performance.md. What was not measured is left out.
import { LINKS, RATES } from './network.js'
import { type Case, figure, type Key, median, quantile, type Results, spread } from './results.js'
import { PEERS, type Sample, type System } from './sync.js'

const SYSTEMS = ['weightsync', ...Object.keys(PEERS)] as System[]
const CASES: Case[] = ['bf16-1e-6', 'bf16-2e-5', 'f32-2e-5', 'join', 'ten-times', 'tiny', 'echo']
const SPARSE = 'bf16-1e-6 weightsync loopback'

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
  const bytes = (name: Case, target: number): string[][] => {
    const ratio = mid(`${name} weightsync loopback`, 'bytes') / mid(`${name} xor-zstd loopback`, 'bytes')
    return row(`Bytes of a ${name} step, against XOR + zstd`, '≤', target, ratio)
  }
  const lead = (link: keyof typeof RATES, target: number): string[][] => {
    const peers = SYSTEMS.filter((system) => !/^(weightsync|xor)/.test(system))
    const best = Math.min(...peers.map((system) => mid(`bf16-1e-6 ${system} ${link}`)).filter(Number.isFinite))
    const measure = `Speed of that step at ${link}, against the best of gloo, rsync, Flower and hivemind`
    return row(measure, '≥', target, best / mid(`bf16-1e-6 weightsync ${link}`), '×')
  }
  const memory = (name: Case, times: number): string[][] => {
    const key: Key = `${name} weightsync loopback`
    const peak = Math.max(...LINKS.flatMap((link) => all(`${name} weightsync ${link}`, 'peakBytes')))
    const limit = (times * mid(key, 'modelBytes')) / 1e6 + 200
    return row(`Follower's peak memory, ${name} (${times} × the model + 200 MB)`, '≤', limit, peak / 1e6, ' MB')
  }
  const joined = (link: keyof typeof RATES, field: keyof Sample): number => mid(`join weightsync ${link}`, field)
  const linkShare = (8000 * joined('1gbit', 'modelBytes')) / joined('1gbit', 'ms') / RATES['1gbit']
  const snapshotShare = joined('100mbit', 'bytes') / joined('100mbit', 'modelBytes')
  const work = mid('bf16-1e-6 xor-zstd loopback', 'workMs')
  const trips = mid('tiny weightsync loopback') / mid('echo weightsync loopback')
  const stall = Math.max(...(Object.keys(results) as Key[]).map((key) => most(key, 'stallMs')).filter(Number.isFinite))
  return [
    bytes('bf16-1e-6', 0.5),
    bytes('bf16-2e-5', 0.5),
    bytes('f32-2e-5', 0.9),
    row('Bytes of a bf16 snapshot at 100mbit, against raw', '≤', 70, 100 * snapshotShare, '%'),
    row("Time of a bf16-1e-6 step on loopback, against XOR + zstd's encode and apply", '≤', 0.6, mid(SPARSE) / work),
    lead('1gbit', 4),
    lead('100mbit', 25),
    row("A joiner's full transfer at 1gbit, against the link's rate", '≥', 85, 100 * linkShare, '%'),
    row('A tiny update, publish to ack, in round trips of a bare libp2p stream', '≤', 5, trips),
    row("Readers blocked, of a bf16-1e-6 step's time", '≤', 10, (100 * mid(SPARSE, 'lockMs')) / mid(SPARSE), '%'),
    row('Longest event-loop stall outside the lock, in any case', '≤', 50, stall, ' ms'),
    memory('bf16-1e-6', 1.25),
    memory('f32-2e-5', 2.2),
    row('Time for ten times the model', '≤', 11, mid('ten-times weightsync loopback') / mid(SPARSE), '×'),
  ].flat()
}

export function report(results: Results): string {
  const times: string[][] = []
  const details: string[][] = []
  for (const name of CASES) {
    for (const system of SYSTEMS) {
      const byLink = LINKS.map((link) => results[`${name} ${system} ${link}`] ?? [])
      const [local, fast] = byLink
      const of = (samples: Sample[], field: keyof Sample, unit = 1): number[] =>
        samples.flatMap((sample) => sample[field] ?? []).map((value) => value / unit)
      if (byLink.flat().length === 0) continue
      const sent = [of(local, 'bytes', 1e6), of(fast, 'wireBytes', 1e6)].find((values) => values.length > 0)
      const runs = byLink.map((samples) => samples.length).join(', ')
      const sentText = sent ? figure(median(sent)) : ''
      times.push([name, system, sentText, ...byLink.map((samples) => spread(of(samples, 'ms'))), runs])
      const parts = (['workMs', 'publishMs', 'lockMs', 'stallMs'] as const).map((field) => spread(of(local, field)))
      if (parts.some(Boolean)) details.push([name, system, ...parts])
    }
  }
  return [
    table(['Measure', 'Target', 'Measured', 'Met'], targets(results)),
    table(['Case', 'System', 'MB sent', ...LINKS.map((link) => `${link}, ms`), 'Runs'], times),
    table(['Case', 'System', 'Encode and apply, ms', '`publish` call, ms', 'Lock, ms', 'Longest stall, ms'], details),
  ].join('\n\n')
}
