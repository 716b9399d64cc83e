// `npm run bench`: weightsync beside its peers, on real training steps. docs/performance.md has the method.
import { cpus, totalmem } from 'node:os'
import { Command, Option } from 'commander'
import { script, withAgents } from './speed/agent.js'
import { LINKS, type Link, makeNetwork, PLAIN_LOOPBACK, type Place } from './speed/network.js'
import { report } from './speed/report.js'
import { type Case, readResults, spread, writeResults } from './speed/results.js'
import { ownPython, run, stepFiles, type Workload } from './speed/setup.js'
import { PEERS, type Sample, type System, timeJoins, timeSteps } from './speed/sync.js'

const PARTS = ['bf16-1e-6', 'ten-times', 'tiny', 'join', 'bf16-2e-5', 'f32-2e-5'] as const
const SYSTEMS = ['weightsync', ...Object.keys(PEERS)] as System[]

const choice = (flags: string, description: string, values: readonly string[]): Option =>
  new Option(flags, description).choices(values).default(values, 'all')

const options = new Command('npm run bench --')
  .addOption(choice('--parts <part...>', 'what to measure', PARTS))
  .addOption(choice('--systems <system...>', 'whom to measure', SYSTEMS))
  .addOption(choice('--links <link...>', 'all but loopback need Linux and root', LINKS))
  .option('--python <path>', 'a Python that has bench/speed/requirements.txt (default: one made in .cache/bench-venv)')
  .option('--out <file>', 'results, which replace those of the same cases in it', '.cache/bench/results.json')
  .option('--plot <file>', 'where to draw the plot', '.cache/bench/performance.svg')
  .option('--report', 'measure nothing, and show the saved results')
  .parse()
  .opts<{
    parts: (typeof PARTS)[number][]
    systems: System[]
    links: Link[]
    python?: string
    out: string
    plot: string
    report?: true
  }>()

const python = options.python ?? ownPython()
const results = readResults(options.out)

function record(name: Case, system: System, link: Link, samples: Sample[]): void {
  results[`${name} ${system} ${link}`] = samples
  writeResults(options.out, results)
  console.error(`${name}, ${system}, ${link}: ${spread(samples.map(({ ms }) => ms))} ms`)
}

/** Runs on loopback, at 1 Gbit/s and at 100 Mbit/s. What takes over 10 s a run gets fewer. */
function runsOf(part: Case, system: System): number[] {
  const sendsDeltas = system === 'weightsync' || system.startsWith('xor')
  if (part === 'bf16-1e-6') return sendsDeltas ? [9, 9, 9] : [3, 3, 1]
  if (part === 'join') return system === 'weightsync' ? [3, 5, 2] : []
  if (part === 'ten-times') return system === 'weightsync' ? [5] : []
  if (part === 'bf16-2e-5') return system === 'weightsync' || system === 'xor-zstd' ? [5, 3, 3] : []
  return system === 'weightsync' || system === 'xor-zstd' || system === 'gloo' ? [5, 3] : []
}

function makePlaces(): [Place, Link[]][] {
  try {
    const { loopback, wire } = makeNetwork()
    return [
      [loopback, ['loopback']],
      [wire, ['1gbit', '100mbit']],
    ]
  } catch (error) {
    console.error(`Only loopback is measured: the other links need Linux, root and iproute2. ${error}`)
    return [[PLAIN_LOOPBACK, ['loopback']]]
  }
}

function timeTiny(): Promise<void> {
  const command = script('latency-agent.js')
  return withAgents([command, command], async (publisher, follower) => {
    const target = await follower.call<object>('connect', { ticket: await publisher.call('listen') })
    for (const name of ['echo', 'tiny'] as const) {
      const times = await publisher.call<number[]>(name === 'echo' ? name : 'publish', { ...target, count: 1000 })
      const samples = times.map((ms) => ({ ms }))
      record(name, 'weightsync', 'loopback', samples)
    }
  })
}

async function timePart(
  part: Workload | 'join' | 'ten-times',
  system: System,
  places: [Place, Link[]][],
): Promise<void> {
  for (const [place, links] of places) {
    const counts = links
      .map((link): [Link, number] => [link, runsOf(part, system)[LINKS.indexOf(link)]])
      .filter(([link, count]) => count && options.links.includes(link))
    if (counts.length === 0) continue
    const files = stepFiles(part === 'join' || part === 'ten-times' ? 'bf16-1e-6' : part, python)
    const setup = { system, python, place, files, tiles: part === 'ten-times' ? 10 : 1 }
    for (const [link, samples] of await (part === 'join' ? timeJoins : timeSteps)(setup, counts))
      record(part, system, link, samples)
  }
}

if (!options.report) {
  console.error(
    `${cpus().length} × ${cpus()[0].model}, ${Math.round(totalmem() / 2 ** 30)} GiB, Node ${process.version}`,
  )
  const places = makePlaces()
  for (const part of options.parts) {
    for (const system of options.systems) {
      try {
        if (part !== 'tiny') await timePart(part, system, places)
        else if (system === 'weightsync') await timeTiny()
      } catch (error) {
        console.error(`${part}, ${system} failed: ${(error as Error).message}`)
        process.exitCode = 1
      }
    }
  }
}
console.log(report(results))
run(python, 'bench/speed/plot.py', options.out, options.plot)
