// `npm run bench`: weightsync against its targets, beside its peers. docs/performance.md has the method.
import { spawnSync } from 'node:child_process'
import { existsSync } from 'node:fs'
import { cpus, totalmem } from 'node:os'
import { resolve } from 'node:path'
import { Command, Option } from 'commander'
import { type Choice, chooseCases, measureActions } from './actions/measure.js'
import { INTERFACES } from './actions/member.js'
import { isAction, reportActions } from './actions/report.js'
import { ROWS, SIZES } from './actions/rows.js'
import { now } from './speed/agent.js'
import { LINKS, placeOf } from './speed/network.js'
import { FURTHER_RUNS, GPU_RUNS, MAIN_RUNS, PARTS, type Run } from './speed/parts.js'
import { gpuCase, report } from './speed/report.js'
import { readResults, spread, writeResults } from './speed/results.js'
import { ownPython, run, withFolders } from './speed/setup.js'
import { Stage } from './speed/stage.js'

const SYSTEMS = [...new Set([...MAIN_RUNS, ...FURTHER_RUNS].flatMap(([, , , ...systems]) => systems))]

const choice = (flags: string, description: string, values: readonly string[]): Option =>
  new Option(flags, description).choices(values).default(values, 'all')

const command = new Command('npm run bench --')
  .option('--all', 'add the slower runs: more links, whole copies, rsync, Flower and hivemind')
  .addOption(new Option('--gpu', "measure the GPU's targets, and nothing else").conflicts('all'))
  .option('--device <device>', "with --gpu: torch's device", 'cuda')
  .option('--parameters <count>', "with --gpu: the model's size", Number, 6.7e9)
  .option('--baseline <dir>', 'a built checkout of an earlier release, which takes turns with this one')
  .option('--build <dir>', 'the built checkout to measure', '.')
  .addOption(choice('--parts <part...>', 'what to measure', [...Object.keys(PARTS), 'actions']))
  .addOption(
    new Option('--actions <action...>', 'only these rows of the table of actions')
      .choices(Object.keys(ROWS))
      .implies({ parts: ['actions'] }),
  )
  .addOption(choice('--interfaces <interface...>', 'for actions', INTERFACES))
  .addOption(choice('--sizes <size...>', 'for actions', SIZES))
  .option('--large <MiB>', 'for actions: the size of the large model', Number, 1024)
  .option('--samples <count>', 'for actions: how often to time each (default: once, or if quick 3 times)', Number)
  .addOption(choice('--systems <system...>', 'whom to measure', SYSTEMS))
  .addOption(choice('--links <link...>', 'all but loopback need root', LINKS))
  .option('--steps <count>', 'time at most so many steps in each run', Number)
  .option('--warm <GiB>', 'touch so much free memory before each timing', Number, 0)
  .option('--python <path>', 'a Python that has bench/speed/requirements.txt (default: one made in .cache/bench-venv)')
  .option('--out <file>', 'results, which replace those of the same cases in it', '.cache/bench/results.json')
  .option('--plot <file>', 'draw the sparse step as SVG, with matplotlib')
  .option('--report', 'measure nothing, and show the saved results')
  .parse()
const options = command.opts<
  Choice &
    Record<'parts' | 'systems' | 'links', string[]> &
    Record<'device' | 'build' | 'out', string> &
    Partial<Record<'baseline' | 'python' | 'plot', string> & Record<'all' | 'gpu' | 'report', true>> & {
      parameters: number
      warm: number
      steps?: number
    }
>()
const { device, parameters, steps = Infinity } = options
const checkouts: Record<string, string | undefined> = { weightsync: options.build, baseline: options.baseline }
const python = (): string =>
  options.python ?? ownPython(options.all || options.plot ? 'requirements-all.txt' : 'requirements.txt')
Stage.warmGiB = options.warm
const results = readResults(options.out)

const cases = options.parts.includes('actions') && !options.gpu ? chooseCases(options) : []

function chooseRuns(): Run[] {
  const offered = options.gpu ? GPU_RUNS : options.all ? [...MAIN_RUNS, ...FURTHER_RUNS] : MAIN_RUNS
  const runs = offered.flatMap(([part, link, count, ...all]): Run[] => {
    const systems = all.filter((name) => options.systems.includes(name) && (name !== 'baseline' || options.baseline))
    const isChosen = options.parts.includes(part) && options.links.includes(link) && systems.includes(all[0])
    return isChosen ? [[part, link, Math.min(count, steps), ...systems]] : []
  })
  if (runs.length + cases.length === 0)
    command.error('No run matches. Some need --all or --gpu, and those that take turns with weightsync need it too.')
  return runs
}

function checkSetup(): void {
  if (!(parameters >= 1e6 && steps >= 2)) command.error('--parameters must be at least 1e6, and --steps at least 2.')
  if (!(options.large >= 64 && (options.samples ?? 1) >= 1))
    command.error('--large must be at least 64, and --samples at least 1.')
  for (const dir of Object.values(checkouts))
    if (dir && !existsSync(resolve(dir, 'dist/src/index.js')))
      command.error(`${dir} is not built. Run "npm run build" there.`)
  if (!options.gpu) return
  const probe = spawnSync(python(), ['-c', 'import sys, torch; torch.ones(1, device=sys.argv[1])', device], {
    encoding: 'utf8',
  })
  const cause = probe.error?.message ?? probe.stderr.trim().split('\n').at(-1)
  if (probe.status !== 0)
    command.error(
      `torch cannot use the device "${device}": ${cause}\nTo try the benchmark without a GPU, add --device cpu --parameters 2e7.`,
    )
}

async function measure([part, link, count, ...systems]: Run, newFolder: () => string): Promise<void> {
  const began = now()
  const stage = new Stage(python(), await placeOf(link, python()), link, newFolder)
  const builds = systems.flatMap((system) => (checkouts[system] ? { system, build: resolve(checkouts[system]) } : []))
  const peers = systems.filter((name) => !checkouts[name])
  const timed = await PARTS[part]({ stage, count, builds, peers, model: { device, parameters } }).finally(() =>
    stage.close(),
  )
  const name = options.gpu ? gpuCase(device, parameters) : part
  for (const [system, samples] of Object.entries(timed)) {
    results[`${name} ${system} ${link}`] = samples
    console.error(`${name}, ${system}, ${link}: ${spread(samples.map(({ ms }) => ms))} ms`)
  }
  writeResults(options.out, results)
  console.error(`That run took ${Math.round((now() - began) / 1000)} s.`)
}

if (!options.report) {
  const runs = chooseRuns()
  checkSetup()
  console.error(
    `${cpus().length} × ${cpus()[0].model}, ${Math.round(totalmem() / 2 ** 30)} GiB, Node ${process.version}`,
  )
  for (const each of runs) {
    await withFolders((newFolder) => measure(each, newFolder)).catch((error: Error) => {
      console.error(`${each.join(' ')} failed: ${error.message}`)
      process.exitCode = 1
    })
  }
  await measureActions(cases, { ...options, build: resolve(options.build), python }, (key, samples) => {
    results[key] = samples
    writeResults(options.out, results)
  })
}
const others = Object.fromEntries(Object.entries(results).filter(([key]) => !isAction(key)))
const tables = [
  options.parts.some((part) => part in PARTS) && report(others),
  options.parts.includes('actions') && reportActions(results),
]
console.log(tables.filter(Boolean).join('\n\n'))
if (options.plot) run(python(), 'bench/speed/plot.py', options.out, options.plot)
// The delay line would keep the process alive.
process.exit()
