// Five daemons that each know four digits learn all ten, by merge rounds.
import { setImmediate } from 'node:timers/promises'
import { modelPath } from '../../src/cli/client.js'
import { table } from '../../src/cli/format.js'
import { withVersion } from '../../src/cli/weights-input.js'
import { formatDuration } from '../../src/daemon/setup/units.js'
import { formatBytes, hasCode, WeightSyncError } from '../../src/errors.js'
import type { Contribution, Role, Version, VersionRef } from '../../src/node/api.js'
import type { MergeStrategy } from '../../src/weights/merge/merge.js'
import { readTensors, sourceOfTensors, type Tensors } from '../../src/weights/tensors/tensors.js'
import { chart } from './chart.js'
import { type Daemon, MODEL } from './daemon.js'
import { exportFrom } from './fingerprint.js'
import type { Mesh } from './mesh.js'
import type { Screen } from './screen.js'
import { EXAMPLES_EACH, Federation, ROUNDS, SHARES } from './training/federation.js'

export const FAULTS = ['kill', 'nan', 'huge'] as const
type Fault = (typeof FAULTS)[number]

/** Of the nodes after the first, which merges and learns too. */
export const FEDERATED_ROLES = SHARES.slice(1).map((): Role => 'learner')

/** Which learner has each fault, and the round, from 1, in which it begins. */
const PLAN: Record<Fault, { learner: number; round: number; story: string }> = {
  huge: { learner: 1, round: 5, story: 'sends its values times a million from now on' },
  nan: { learner: 2, round: 10, story: 'sends NaN from now on' },
  kill: { learner: 4, round: 15, story: 'is killed with SIGKILL' },
}
const POINTS = { belowCentral: 3, aboveAlone: 20 }
const TOP_K = 0.03
const CATCH_UP_MS = 300_000

export interface FederatedOptions {
  seed: number
  strategy?: MergeStrategy
  faults?: Fault[]
}

function draftOf(daemon: Daemon, at?: string): Promise<{ tensors: Tensors; version: Version }> {
  return withVersion(daemon.context, MODEL, { at }, async ({ source, version }) => ({
    tensors: await readTensors(source),
    version,
  }))
}

function spoil(tensors: Tensors, fault: Fault | undefined): Tensors {
  for (const tensor of tensors.values()) {
    const data = tensor.data as Float32Array
    if (fault === 'nan') data[0] = Number.NaN
    if (fault === 'huge') data.set(data.map((value) => value * 1e6))
  }
  return tensors
}

/** Each learner trains on what its own daemon holds. Resolves to the refusal of NaN, if there was one. */
async function playRound(
  daemons: Daemon[],
  federation: Federation,
  { round, base, faults, sent }: { round: number; base: VersionRef; faults: Fault[]; sent: Contribution[] },
): Promise<WeightSyncError | undefined> {
  async function contribute(daemon: Daemon, wait: boolean): Promise<WeightSyncError | undefined> {
    const learner = daemons.indexOf(daemon)
    const fault = faults.find((each) => PLAN[each].learner === learner && PLAN[each].round <= round)
    await daemon.waitFor(base, CATCH_UP_MS)
    const { tensors } = await draftOf(daemon, base.id)
    const learned = sourceOfTensors(spoil(federation.learn(learner, round - 1, tensors), fault))
    try {
      sent.push(await daemon.contribute(learned, { base: base.id, samples: EXAMPLES_EACH, wait, timeout: CATCH_UP_MS }))
    } catch (error) {
      if (fault === 'nan' && hasCode(error, 'non_finite')) return error
      // On a stalled machine the writer may take a learner for offline, and merge without it.
      if (hasCode(error, 'stale_base')) return
      throw error
    }
    if (fault === 'nan') throw new WeightSyncError('internal', `Round ${round} merged NaN from ${daemon.name}.`)
  }
  // A round waits for learners and not for writers, so the writer's own work goes in first.
  const [writer, ...learners] = daemons.filter(({ state }) => state === 'up')
  await contribute(writer, false)
  return (await Promise.all(learners.map((daemon) => contribute(daemon, true)))).find(Boolean)
}

/** Yields between the runs, so that daemons that are starting meanwhile are attended to. */
async function baselinesOf(federation: Federation): Promise<{ central: number; alone: number[] }> {
  const everyone = [...SHARES.keys()]
  const alone: number[] = []
  for (const learner of everyone) {
    await setImmediate()
    alone.push(federation.baseline([learner]))
  }
  await setImmediate()
  return { central: federation.baseline(everyone), alone }
}

/** All the rounds, from the first weights. `up` and `down` are a learner's mean bytes a round, without records. */
async function train(
  { daemons }: Mesh,
  screen: Screen,
  federation: Federation,
  plan: { strategy: MergeStrategy; topK: number | null; faults: Fault[]; marks: Record<string, number> },
): Promise<{ topK: number | null; accuracy: number; up: number; down: number; version: Version }> {
  const { strategy, topK, faults, marks } = plan
  const [writer, ...learners] = daemons
  await writer.call(`PATCH ${modelPath(MODEL, 'policy')}`, { json: { strategy, topK } })
  const waitFor = learners.map(({ peer }) => peer)
  let base: Version = await writer.publish(sourceOfTensors(federation.initial), {}, { waitFor })
  const accuracies: number[] = []
  const sent: Contribution[] = []
  let fetched = 0
  for (let round = 1; round <= ROUNDS; round++) {
    for (const fault of FAULTS.filter((each) => faults.includes(each) && PLAN[each].round === round)) {
      const daemon = daemons[PLAN[fault].learner]
      if (fault === 'kill') await daemon.kill()
      screen.say('fault', { fault, node: daemon.name, round }, `Round ${round}: ${daemon.name} ${PLAN[fault].story}.`)
    }
    const refusal = await playRound(daemons, federation, { round, base, faults, sent })
    if (refusal && round === PLAN.nan.round) {
      screen.say('refused', { code: refusal.code, message: refusal.message }, `  ${refusal.message} [${refusal.code}]`)
    }
    const merged = await draftOf(writer)
    base = merged.version
    fetched += base.bytes
    const accuracy = federation.accuracy(merged.tensors)
    const contributors = base.merge?.contributors.length
    accuracies.push(accuracy)
    const caption = `Round ${round}: ${accuracy.toFixed(1)}% on held-out digits, merged from ${contributors} learners.`
    screen.tick('round', { round, seq: base.seq, accuracy, contributors, topK, bytes: base.bytes }, caption)
    screen.show(['', ...chart(accuracies, ROUNDS, marks), '', caption])
  }
  screen.settle()

  const up = Math.round(sent.reduce((sum, { bytes }) => sum + bytes, 0) / sent.length)
  return { topK, accuracy: accuracies[ROUNDS - 1], up, down: Math.round(fetched / ROUNDS), version: base }
}

/** Returns whether every check passed. */
export async function runFederated(mesh: Mesh, screen: Screen, options: FederatedOptions): Promise<boolean> {
  const began = performance.now()
  const { faults = [], strategy = faults.includes('huge') ? 'median' : 'contributor-mean' } = options
  const { daemons } = mesh
  const federation = new Federation(options.seed)
  const [, { central, alone }] = await Promise.all([mesh.start(), baselinesOf(federation)])
  const bestAlone = Math.max(...alone)
  screen.say(
    'baselines',
    { central, alone, shares: SHARES, strategy },
    ...daemons.map(
      ({ name }, at) => `${name} has digits ${SHARES[at].join(' ')}, and alone gets ${alone[at].toFixed(1)}%.`,
    ),
    `Central training on all their data gets ${central.toFixed(1)}%. Merging by ${strategy}.`,
  )

  const marks = { central, 'best alone': bestAlone }
  const exact = await train(mesh, screen, federation, { strategy, topK: null, faults, marks })
  const { accuracy } = exact
  // Faults take data away, and a robust strategy sets aside what only two learners of five know.
  const isFairRace = faults.length === 0 && (strategy === 'contributor-mean' || strategy === 'fedavg')
  if (isFairRace) screen.say('sparse', { topK: TOP_K }, `Again from the start, with --top-k ${TOP_K}, which is lossy.`)
  const sparse = isFairRace
    ? await train(mesh, screen, new Federation(options.seed, { goesOn: false }), {
        strategy,
        topK: TOP_K,
        faults,
        marks,
      })
    : undefined
  const { version: base } = sparse ?? exact
  const runs = (sparse ? [exact, sparse] : [exact]).map(({ topK, accuracy, up, down }) => ({
    topK,
    accuracy,
    up,
    down,
  }))
  const rows = runs.map(({ topK, accuracy, up, down }) => [
    topK === null ? 'exact' : `--top-k ${topK}`,
    `${accuracy.toFixed(1)}%`,
    formatBytes(up),
    formatBytes(down),
  ])
  screen.say('bytes', { runs }, ...table([['UPLOADS', 'ACCURACY', 'UP A ROUND', 'DOWN A ROUND'], ...rows], [1, 2, 3]))

  const up = daemons.filter(({ state }) => state === 'up')
  await Promise.all(up.map((daemon) => daemon.waitFor(base, CATCH_UP_MS)))
  const exports = await Promise.all(up.map(exportFrom))
  const failures: string[] = []
  if (new Set(exports.map(({ fingerprint }) => fingerprint)).size > 1)
    failures.push('The nodes exported different bytes.')
  if (!(accuracy >= bestAlone + POINTS.aboveAlone))
    failures.push(`It is not ${POINTS.aboveAlone} points above that learner.`)
  if (sparse && !(sparse.accuracy >= bestAlone + POINTS.aboveAlone))
    failures.push(`With sparse uploads it is not ${POINTS.aboveAlone} points above that learner.`)
  if (isFairRace && central - accuracy > POINTS.belowCentral)
    failures.push(`It is over ${POINTS.belowCentral} points below central.`)
  const ok = failures.length === 0
  const figures = `federated ${accuracy.toFixed(1)}%, central ${central.toFixed(1)}%, best learner alone ${bestAlone.toFixed(1)}%.`
  const verdict = ok ? `Passed in ${formatDuration(performance.now() - began)}:` : 'Failed:'
  screen.say('result', { ok, failures, accuracy, central, alone, exports }, [verdict, figures, ...failures].join(' '))
  return ok
}
