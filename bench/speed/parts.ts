// What can be measured, and how often. docs/performance.md describes each part.
import { MODEL } from '../mesh/common.js'
import { measureLaggards, timeJoiners } from './daemons.js'
import { MODULE_PEERS, ModulePair, type PairSetup } from './modules.js'
import type { Link } from './network.js'
import { gigabyteFile, stepFiles, type Workload } from './setup.js'
import type { Contender, Stage, Timed } from './stage.js'
import { PEERS, startPair, timeJoins, timeTiny } from './sync.js'

export interface Trial {
  stage: Stage
  count: number
  /** The checkouts that take turns: `weightsync`, and maybe `baseline`. */
  builds: Pick<PairSetup, 'system' | 'build'>[]
  peers: string[]
}

type GpuTrial = Trial & { model: { parameters: number; device: string } }

/** Of the elements, about as in a real step of a large model in bf16. */
const GPU_SHARE = 0.014
const COST = { changes: 300_000, warmUp: [1, 2, 3, 4], sizes: { '64MiB': 2 ** 26, '1GiB': 2 ** 30 } }

async function inOrder<T, U>(items: T[], start: (item: T) => Promise<U>): Promise<U[]> {
  const started: U[] = []
  for (const item of items) started.push(await start(item))
  return started
}

/** The peers that work on a module share the first build's processes. */
function modulePairs(
  { stage, builds, peers }: Trial,
  setup: Omit<PairSetup, 'system' | 'build'>,
  role?: 'learner',
): Promise<ModulePair[]> {
  const shared = peers.filter((name) => MODULE_PEERS.includes(name))
  return inOrder(builds, (build) =>
    ModulePair.start(stage, { ...build, peers: build === builds[0] ? shared : [], ...setup }, role),
  )
}

function otherPeers({ stage, peers }: Trial, files: string[]): Promise<Contender[]> {
  return inOrder(
    peers.filter((name) => name in PEERS),
    (system) => startPair(stage, { system, files }),
  )
}

const realSteps =
  (workload: Workload, warmUp?: number[]) =>
  async (trial: Trial): Promise<Timed> => {
    const { stage, builds, count } = trial
    const files = stepFiles(workload, stage.python)
    const pairs = await modulePairs(trial, { workload: { files } })
    const timed = await stage.inTurns(
      [...pairs.map(({ step }) => step), ...(await otherPeers(trial, files))],
      count,
      warmUp,
    )
    if (workload === 'bf16-3e-6' && stage.link === 'loopback' && pairs.length > 0)
      timed[`${builds[0].system}-async`] = await pairs[0].stepsInBackground()
    return timed
  }

const embedded =
  (workload: Workload) =>
  async ({ stage, builds, count }: Trial): Promise<Timed> => {
    const files = stepFiles(workload, stage.python)
    return stage.inTurns(await inOrder(builds, (build) => startPair(stage, { ...build, files })), count)
  }

/** One pair takes each kind of trainer in turn, since its first version takes longer than all the steps. */
async function onDevice({ stage, builds: [{ build }], peers, count, model }: GpuTrial): Promise<Timed> {
  const connect = { baseline: 'device' } as const
  const workload = { ...model, share: GPU_SHARE }
  const pair = await ModulePair.start(stage, { system: 'device', build, peers, workload, connect })
  const timed = { first: [pair.first], ...(await stage.inTurns([pair.step], count)) } as Timed
  if (stage.link !== 'loopback') return timed
  timed['device-async'] = await pair.stepsInBackground()
  for (const trainer of [{ system: 'host' }, { system: 'fsdp2', connect, isSharded: true }]) {
    await pair.changeTrainer(trainer)
    Object.assign(timed, await stage.inTurns([pair.step], count))
    timed[`${trainer.system}-async`] = await pair.stepsInBackground()
  }
  return timed
}

export const PARTS = {
  'bf16-3e-6': realSteps('bf16-3e-6'),
  gpt2: realSteps('gpt2-bf16-3e-6'),
  'bf16-2e-5': realSteps('bf16-2e-5'),
  'f32-2e-5': realSteps('f32-2e-5', [1]),
  typescript: embedded('bf16-3e-6'),
  'typescript-dense': embedded('f32-2e-5'),
  async cost({ stage, builds: [{ build }], count }: Trial): Promise<Timed> {
    const pairs = await inOrder(Object.entries(COST.sizes), ([system, bytes]) => {
      const workload = { parameters: bytes / 2, share: COST.changes / (bytes / 2), device: 'cpu' }
      return ModulePair.start(stage, { system, build, workload })
    })
    return stage.inTurns(
      pairs.map(({ step }) => step),
      count,
      COST.warmUp,
    )
  },
  memory: ({ stage, builds: [{ build }], count }: Trial) => measureLaggards(stage, build, count),
  async merge(trial: Trial): Promise<Timed> {
    const pairs = await modulePairs(
      trial,
      { workload: { files: stepFiles('bf16-2e-5', trial.stage.python) } },
      'learner',
    )
    return trial.stage.inTurns(
      pairs.map(({ round }) => round),
      trial.count,
      [0],
    )
  },
  async disk(trial: Trial): Promise<Timed> {
    const workload = { files: stepFiles('bf16-3e-6', trial.stage.python) }
    const pairs = await modulePairs(trial, { workload, flags: ['--max-memory', '128MiB'] })
    const timed = await trial.stage.inTurns(
      pairs.map(({ step }) => step),
      trial.count,
    )
    for (const daemon of pairs.flatMap(({ daemons }) => daemons))
      if ((await daemon.status()).models[MODEL].held !== 'disk') throw new Error('A daemon held the model in memory.')
    return timed
  },
  async gigabyte(trial: Trial): Promise<Timed> {
    const { stage, builds, count } = trial
    const file = await gigabyteFile(stage.python)
    if (builds.length === 0) return stage.inTurns(await otherPeers(trial, [file]), count, [0])
    return { weightsync: await timeJoiners(stage, builds[0].build, file, count) }
  },
  join: async ({ stage, builds: [build], count }: Trial): Promise<Timed> => ({
    weightsync: await timeJoins(stage, { ...build, files: stepFiles('bf16-3e-6', stage.python) }, count),
  }),
  tiny: ({ stage, builds: [{ build }], count }: Trial) => timeTiny(stage, build, count),
  gpu: onDevice,
}

/** The systems of one run take turns, for so many timed steps. */
export type Run = [part: keyof typeof PARTS, link: Link, count: number, ...systems: string[]]

export const MAIN_RUNS: Run[] = [
  ['bf16-3e-6', 'loopback', 9, 'weightsync', 'xor-zstd', 'script', 'gloo'],
  ['gpt2', 'loopback', 9, 'weightsync', 'xor-zstd', 'script'],
  ['bf16-3e-6', '100mbit', 5, 'weightsync', 'baseline', 'xor-zstd', 'script'],
  ['cost', 'loopback', 12, 'weightsync'],
  ['memory', 'loopback', 6, 'weightsync'],
  ['f32-2e-5', 'loopback', 3, 'weightsync', 'baseline'],
  ['f32-2e-5', '1gbit', 3, 'weightsync', 'baseline'],
  ['merge', 'loopback', 3, 'weightsync', 'baseline'],
  ['typescript', 'loopback', 7, 'weightsync', 'baseline'],
  ['disk', 'loopback', 7, 'weightsync', 'baseline'],
]

export const FURTHER_RUNS: Run[] = [
  ['bf16-3e-6', '1gbit', 3, 'weightsync', 'xor-zstd', 'script', 'gloo'],
  ...['rsync-whole', 'rsync-delta', 'flower', 'hivemind'].flatMap((peer): Run[] => [
    ['bf16-3e-6', 'loopback', 3, peer],
    ['bf16-3e-6', '1gbit', 2, peer],
  ]),
  ['bf16-2e-5', 'loopback', 3, 'weightsync', 'xor-zstd', 'script', 'gloo'],
  ['f32-2e-5', '1gbit', 4, 'weightsync', 'xor-zstd', 'gloo'],
  ['typescript-dense', 'loopback', 3, 'weightsync', 'baseline'],
  ['gigabyte', '1gbit', 3, 'weightsync'],
  ['gigabyte', '1gbit', 2, 'rsync-whole'],
  ['gigabyte', '1gbit-100ms', 3, 'weightsync'],
  ['gigabyte', '1gbit-100ms', 2, 'socket'],
  ['join', 'loopback', 3, 'weightsync'],
  ['join', '100mbit', 1, 'weightsync'],
  ['tiny', 'loopback', 1000, 'weightsync'],
]

export const GPU_RUNS: Run[] = [
  ['gpu', 'loopback', 5, 'weightsync', 'script'],
  ['gpu', '1gbit', 3, 'weightsync', 'script'],
]
