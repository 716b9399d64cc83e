// `npm run bench`: weightsync beside its peers, on real training steps. docs/performance.md has the method.
import { cpus, totalmem } from 'node:os'
import { Command, Option } from 'commander'
import { script, withAgents } from './speed/agent.js'
import { timeJoiners, timeModules } from './speed/daemons.js'
import { LINKS, type Link, makePlaces, PLAIN_LOOPBACK, type Place } from './speed/network.js'
import { report } from './speed/report.js'
import { CASES, type Case, readResults, type Sample, type System, spread, writeResults } from './speed/results.js'
import { gigabyteFile, ownPython, run, stepFiles } from './speed/setup.js'
import { type PEERS, timeJoins, timeSteps, timeThreads } from './speed/sync.js'

/** `weightsync` brings the peers that share its two Python processes. `threads` is a publisher alone. */
type Entrant = 'weightsync' | 'library' | 'threads' | keyof typeof PEERS
type Part = Exclude<Case, 'echo'>

/** Runs on each of `LINKS`. What takes over 10 s a run gets fewer. */
const RUNS: Record<Part, Partial<Record<Entrant, number[]>>> = {
  'bf16-3e-6': {
    ...{ weightsync: [9, 3, 1], library: [9], threads: [9] },
    ...{ 'rsync-whole': [3, 2], 'rsync-delta': [3, 2, 1], flower: [3, 2], hivemind: [3, 2] },
  },
  'ten-times': { weightsync: [5] },
  'bf16-2e-5': { weightsync: [3] },
  'f32-2e-5': { weightsync: [0, 5], library: [3], threads: [3] },
  gigabyte: { weightsync: [0, 3, 0, 3], 'rsync-whole': [0, 2], socket: [0, 0, 0, 2] },
  join: { library: [3, 0, 1] },
  tiny: { library: [1000] },
}
const PARTS = CASES.filter((name) => name !== 'echo')
const ENTRANTS = [...new Set(Object.values(RUNS).flatMap(Object.keys))]

const choice = (flags: string, description: string, values: readonly string[]): Option =>
  new Option(flags, description).choices(values).default(values, 'all')

const options = new Command('npm run bench --')
  .addOption(choice('--parts <part...>', 'what to measure', PARTS))
  .addOption(choice('--systems <system...>', 'whom to measure', ENTRANTS))
  .addOption(choice('--links <link...>', 'all but loopback need Linux and root', LINKS))
  .option('--python <path>', 'a Python that has bench/speed/requirements.txt (default: one made in .cache/bench-venv)')
  .option('--out <file>', 'results, which replace those of the same cases in it', '.cache/bench/results.json')
  .option('--plot <file>', 'where to draw the plot', '.cache/bench/performance.svg')
  .option('--report', 'measure nothing, and show the saved results')
  .parse()
  .opts<{
    parts: Part[]
    systems: Entrant[]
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

function timeTiny(count: number): Promise<void> {
  const command = script('latency-agent.js')
  return withAgents([command, command], async (publisher, follower) => {
    const target = await follower.call<object>('connect', { ticket: await publisher.call('listen') })
    for (const name of ['echo', 'tiny'] as const) {
      const times = await publisher.call<number[]>(name === 'echo' ? name : 'publish', { ...target, count })
      const samples = times.map((ms) => ({ ms }))
      record(name, 'library', 'loopback', samples)
    }
  })
}

async function time(part: Part, entrant: Entrant, link: Link, place: Place, count: number): Promise<void> {
  if (part === 'tiny') return timeTiny(count)
  const files =
    part === 'gigabyte'
      ? [await gigabyteFile(python)]
      : stepFiles(part === 'join' || part === 'ten-times' ? 'bf16-3e-6' : part, python)
  if (entrant === 'threads') {
    const [one, two] = await timeThreads(files, count)
    record(part, 'one-thread', link, one)
    record(part, 'two-threads', link, two)
  } else if (entrant !== 'weightsync') {
    const setup = { system: entrant, python, place, files }
    record(part, entrant, link, await (part === 'join' ? timeJoins : timeSteps)(setup, link, count))
  } else if (part === 'gigabyte') record(part, entrant, link, await timeJoiners(place, files[0], link, count))
  else {
    const isTiled = part === 'ten-times'
    const peers = isTiled ? (['xor-zstd'] as const) : (['xor-zstd', 'gloo'] as const)
    const inBackground = link === 'loopback' && (isTiled || part === 'bf16-3e-6') ? count : 0
    const setup = { python, place, files, tiles: isTiled ? 10 : 1, peers: [...peers], inBackground }
    for (const [system, samples] of await timeModules(setup, link, count)) record(part, system, link, samples)
  }
}

if (!options.report) {
  console.error(
    `${cpus().length} × ${cpus()[0].model}, ${Math.round(totalmem() / 2 ** 30)} GiB, Node ${process.version}`,
  )
  const places: Partial<Record<Link, Place>> = await makePlaces(python).catch((error: unknown) => {
    console.error(`Only loopback is measured: the other links need Linux, root, iproute2 and tun devices. ${error}`)
    return { loopback: PLAIN_LOOPBACK }
  })
  for (const part of options.parts) {
    for (const link of options.links) {
      for (const entrant of options.systems) {
        const [place, count] = [places[link], RUNS[part][entrant]?.[LINKS.indexOf(link)]]
        if (!place || !count) continue
        await time(part, entrant, link, place, count).catch((error: Error) => {
          console.error(`${part}, ${entrant}, ${link} failed: ${error.message}`)
          process.exitCode = 1
        })
      }
    }
  }
}
console.log(report(results))
run(python, 'bench/speed/plot.py', options.out, options.plot)
// The delay line would keep the process alive.
process.exit()
