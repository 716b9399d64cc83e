// The results as the Markdown tables of docs/performance.md.
import { LINKS, type Link } from './network.js'
import { figure, type Key, median, quantile, type Results, type Sample, spread } from './results.js'

type Field = Exclude<keyof Sample, 'limit'>
/** A measure, its upper bound or `{ least }`, what was measured, and its unit. */
export type Target = [measure: string, target: number | { least: number }, value: number, unit?: string]

export const gpuCase = (device: string, parameters: number): string => `${device}-${figure(parameters / 1e9)}B`

export function table(header: string[], rows: string[][]): string {
  return [header, header.map(() => '---'), ...rows].map((cells) => `| ${cells.join(' | ')} |`).join('\n')
}

export function row([measure, target, value, unit = '']: Target): string[] {
  const [bound, isMet] =
    typeof target === 'number' ? [`≤ ${figure(target)}`, value <= target] : [`≥ ${target.least}`, value >= target.least]
  if (!Number.isFinite(value)) return [measure, bound + unit, 'not run', '']
  return [measure, bound + unit, figure(value) + unit, isMet ? 'yes' : '**no**']
}

/** The main targets are always listed, and the further ones only if they were measured. */
function targets(results: Results): string[][] {
  const all = (key: Key, field: Field): number[] => results[key]?.flatMap((sample) => sample[field] ?? []) ?? []
  const mid = (key: Key, field: Field = 'ms'): number => median(all(key, field))
  const most = (key: Key, field: Field): number => quantile(all(key, field), 1)
  const mean = (key: Key, field: Field): number => all(key, field).reduce((a, b) => a + b, 0) / all(key, field).length
  const against = (name: string, peer: string, link: Link = 'loopback', field: Field = 'ms'): number =>
    mid(`${name} weightsync ${link}`, field) / mid(`${name} ${peer} ${link}`, field)

  const gpu = (name: string): Target[] => {
    const wait = (baseline: string): number => mid(`${name} ${baseline}-async loopback`, 'publishMs')
    const toScript = (link: Link): number => mid(`${name} device ${link}`) / mid(`${name} script ${link}`)
    const sharded = mid(`${name} fsdp2 loopback`) / mid(`${name} device loopback`)
    return [
      [`${name}: a step with \`baseline="device"\` on loopback, against the script`, 3, toScript('loopback')],
      [`${name}: the same at 1 Gbit/s`, 1 / 3, toScript('1gbit')],
      [`${name}: the trainer's wait in \`async_publish\``, 500, wait('host'), ' ms'],
      [`${name}: the same with \`baseline="device"\``, 150, wait('device'), ' ms'],
      [`${name}: a step from FSDP2, against a plain module`, 1.2, sharded],
    ]
  }
  const fullSize = gpuCase('cuda', 6.7e9)
  const trials = Object.keys(results).flatMap((key) => /^\S+-[\d.]+B(?= )/.exec(key) ?? [])
  const models = Object.entries({ 'bf16-3e-6': 'SmolLM2-135M', gpt2: 'GPT-2' })
  const laggard = (name: string): number =>
    most(`memory ${name} loopback`, 'peakBytes') / mid(`memory ${name} loopback`, 'modelBytes')
  const cost = mean('cost 1GiB loopback', 'cpuMs') / mean('cost 64MiB loopback', 'cpuMs')
  const main: Target[] = [
    ...gpu(fullSize),
    ...models.map(
      ([name, model]): Target => [
        `A real step of ${model}, module to module, against XOR + zstd + XXH3`,
        0.6,
        against(name, 'xor-zstd'),
      ],
    ),
    ["The daemons' processor time for 300,000 changes in 1 GiB, against the same in 64 MiB", 1.5, cost],
    ...models.map(
      ([name, model]): Target => [
        `Bytes of a step of ${model}, against XOR + zstd`,
        0.5,
        against(name, 'xor-zstd', 'loopback', 'bytes'),
      ],
    ),
    ['Memory of a follower on a channel, in models', 1.2, laggard('channel')],
    ['Memory of a follower under a hold, in models', 1.2, laggard('hold')],
    ['A sparse step at 100 Mbit/s, against the baseline release', 1, against('bf16-3e-6', 'baseline', '100mbit')],
    ['A dense step, against the baseline release', 1, against('f32-2e-5', 'baseline')],
    ['A merge round, against the baseline release', 1, against('merge', 'baseline')],
    ['A sparse step between TypeScript programs, against the baseline release', 1, against('typescript', 'baseline')],
    ['A sparse step of a model on disk, against the baseline release', 1, against('disk', 'baseline')],
  ]

  const memory = (name: string, times: number): Target => {
    const key: Key = `${name} weightsync loopback`
    const measure = `Peak memory of a follower that embeds a node, ${name} (${times} × the model + 200 MB)`
    return [measure, (times * mid(key, 'modelBytes')) / 1e6 + 200, most(key, 'peakBytes') / 1e6, ' MB']
  }
  const dense = Math.max(against('f32-2e-5', 'xor-zstd', '1gbit'), against('f32-2e-5', 'gloo', '1gbit'))
  const snapshot = mid('join weightsync 100mbit', 'bytes') / mid('join weightsync 100mbit', 'modelBytes')
  const pause = mid('typescript weightsync loopback', 'lockMs') / mid('typescript weightsync loopback')
  const ours = (Object.keys(results) as Key[]).filter((key) => key.includes(' weightsync '))
  const stall = Math.max(...ours.flatMap((key) => all(key, 'stallMs')))
  const further: Target[] = [
    [
      'A dense step between TypeScript programs, against the baseline release',
      1,
      against('typescript-dense', 'baseline'),
    ],
    ['Dense f32 step at 1 Gbit/s, against the better of gloo and XOR + zstd', 0.9, dense],
    [
      'A whole copy at 1 Gbit/s with 100 ms of round trip, against a bare socket',
      { least: 80 },
      100 / against('gigabyte', 'socket', '1gbit-100ms'),
      '%',
    ],
    [
      'A joiner of a 1.08 GB bf16 model at 1 Gbit/s, against whole-file rsync',
      1,
      against('gigabyte', 'rsync-whole', '1gbit'),
    ],
    ['Bytes of a bf16-2e-5 step, against XOR + zstd', 0.5, against('bf16-2e-5', 'xor-zstd', 'loopback', 'bytes')],
    ['Bytes of an f32-2e-5 step, against XOR + zstd', 0.9, against('f32-2e-5', 'xor-zstd', '1gbit', 'bytes')],
    ['Bytes of a bf16 snapshot at 100 Mbit/s, against raw', 70, 100 * snapshot, '%'],
    ['Readers of an embedded node blocked, of the time of a sparse step', 10, 100 * pause, '%'],
    ['Longest event-loop stall of an embedding process, outside the lock', 50, stall, ' ms'],
    memory('typescript', 1.25),
    memory('typescript-dense', 2.2),
    ['A tiny update, publish to ack, in round trips of a bare libp2p stream', 5, against('tiny', 'echo')],
  ]
  // The GPU's targets are for one size and device, so another gets no verdict.
  const others = [...new Set(trials)]
    .filter((name) => name !== fullSize)
    .flatMap(gpu)
    .map(row)
  return [
    ...[...main, ...further.filter(([, , value]) => Number.isFinite(value))].map(row),
    ...others.map(([measure, , value]) => [measure, '', value, '']),
  ]
}

export function report(results: Results): string {
  const of = (samples: Sample[], field: Field, unit = 1): number[] =>
    samples.flatMap((sample) => sample[field] ?? []).map((value) => value / unit)
  const times: string[][] = []
  const details: string[][] = []
  const entries = [...new Set(Object.keys(results).map((key) => key.replace(/ \S+$/, '')))].map((key) => key.split(' '))
  for (const [name, system] of entries.sort(([a], [b]) => a.localeCompare(b))) {
    const byLink = LINKS.map((link) => results[`${name} ${system} ${link}`] ?? [])
    const sent = (['bytes', 'wireBytes'] as const)
      .map((field) => of(byLink.flat(), field, 1e6))
      .find(({ length }) => length > 0)
    const runs = byLink.map(({ length }) => length).join(', ')
    times.push([
      name,
      system,
      sent ? figure(median(sent)) : '',
      ...byLink.map((samples) => spread(of(samples, 'ms'))),
      runs,
    ])
    const parts = (['publishMs', 'cpuMs', 'lockMs', 'stallMs'] as const).map((field) => spread(of(byLink[0], field)))
    parts.push(spread(of(byLink[0], 'peakBytes', 1e6)))
    if (parts.some(Boolean)) details.push([name, system, ...parts])
  }
  const columns = ['Trainer blocked, ms', "Daemons' processor, ms", 'Lock, ms', 'Longest stall, ms', 'Peak memory, MB']
  return [
    table(['Measure', 'Target', 'Measured', 'Met'], targets(results)),
    table(['Case', 'System', 'MB sent', ...LINKS.map((link) => `${link}, ms`), 'Runs'], times),
    table(['Case', 'System', ...columns], details),
  ].join('\n\n')
}
