// Prometheus metrics. Every label has a bounded set of values: none lists members or versions.
import { Counter, collectDefaultMetrics, Gauge, Histogram, Registry } from 'prom-client'
import { ERROR_CODES, printable } from '../../errors.js'
import type { ModelStatus, NodeEvents, NodeStatus, WeightSync } from '../../node/api.js'
import type { Activity, Observer } from '../observer.js'
import { serversOf, undoerOf } from '../serving-members.js'
import { troublesOf } from '../troubles.js'

/** Models past this many count only in `weightsync_models`, and in counters under the empty name, which no model has. */
export const MAX_MODEL_LABELS = 100
const MAX_CHANNEL_LABELS = 16

type Sample = [labels: Record<string, string>, value: number | undefined]
type Reading<T> = [name: string, help: string, read: (from: T) => number | undefined]

interface ModelFacts extends ModelStatus {
  time: string | undefined
  step: number | bigint | undefined
  /** Of the other online members that are behind. */
  followerLags: number[]
  followersNotServing: number
  rolledBack: number
  archiveLag: number | undefined
  /** Nothing but on a writer. */
  round: { contributions: unknown[]; missing: unknown[]; refused: unknown[]; quorum?: number } | undefined
}

const NODE_GAUGES: Reading<NodeStatus>[] = [
  ['ready', '1 when /readyz succeeds.', ({ ready }) => Number(ready)],
  ['shut_out', '1 when the mesh turns this node away, as after a revocation.', ({ shutOut }) => Number(!!shutOut)],
  ['models', 'Models that this node follows.', ({ models }) => Object.keys(models).length],
  [
    'archive_faulty',
    '1 while a problem stands with the archive.',
    ({ archive }) => (archive ? Number(!!archive.problem) : undefined),
  ],
  ['archive_lacking_rules', 'Rosters and rules that the archive lacks.', ({ archive }) => archive?.lackingRules],
  ['archive_pending_bytes', 'What is left of the copies that are under way.', ({ archive }) => archive?.pendingBytes],
  ['store_used_bytes', 'Bytes in the store.', ({ disk }) => disk.used],
  ['store_reserved_bytes', 'Bytes set aside for writes under way.', ({ disk }) => disk.reserved],
  ['store_budget_bytes', 'The limit of the store.', ({ disk }) => disk.budget],
  ['memory_used_bytes', 'Bytes counted against the memory budget.', ({ memory }) => memory.used],
  ['memory_budget_bytes', 'The memory budget.', ({ memory }) => memory.budget],
]

const MODEL_GAUGES: Reading<ModelFacts>[] = [
  ['model_seq', 'The seq of the live version.', ({ seq }) => seq],
  [
    'model_served_seq',
    'The seq that every local engine, client and mirror has.',
    ({ clients }) => clients.serving?.seq ?? 0,
  ],
  ['model_step', 'The training step of the live version.', ({ step }) => (step === undefined ? step : Number(step))],
  [
    'model_timestamp_seconds',
    "When the live version was signed, by its author's clock.",
    ({ time }) => (time === undefined ? time : Date.parse(time) / 1000),
  ],
  ['model_bytes', 'The size of the live weights.', ({ modelBytes }) => modelBytes],
  ['model_on_disk', 'Whether the live weights are held on disk.', ({ held }) => Number(held === 'disk')],
  ['model_ready', '1 when the model has caught up.', ({ ready }) => Number(ready)],
  ['model_head_seq', 'The seq of the newest version that is stored here.', ({ head }) => head?.seq ?? 0],
  ['model_on_hold', '1 while a hold keeps this node where it is.', ({ onHold }) => Number(onHold)],
  ['model_faulty', '1 while a problem stands with the model.', ({ problem }) => Number(!!problem)],
  [
    'model_not_serving',
    '1 while a local engine, client or mirror fails to load the live version.',
    ({ clients }) => Number(!!clients.failure),
  ],
  ['model_clients_lacking', 'Local clients that --min-clients still asks for.', ({ clients }) => clients.lacking],
  ['model_archive_lag_versions', 'Versions that the archive is behind this node.', ({ archiveLag }) => archiveLag],
  ['model_lag_versions', 'Versions that this node is behind.', ({ lag }) => lag],
  [
    'model_member_lag_versions',
    'Versions that the slowest other online member is behind.',
    ({ followerLags }) => followerLags.reduce((most, lag) => Math.max(most, lag), 0),
  ],
  ['model_members_behind', 'Other online members that are behind.', ({ followerLags }) => followerLags.length],
  [
    'model_members_not_serving',
    'Other online members whose engine, client or mirror fails.',
    ({ followersNotServing }) => followersNotServing,
  ],
  [
    'model_members_rolled_back',
    'Online members, this node too, that serve a version which was rolled back.',
    ({ rolledBack }) => rolledBack,
  ],
  ['round_missing', 'Learners that the open round lacks. Only on writers.', ({ round }) => round?.missing.length],
  ['round_refused', 'Learners whose work for it was refused. Only on writers.', ({ round }) => round?.refused.length],
  [
    'round_contributions',
    'Contributions in the open round. Only on writers.',
    ({ round }) => round?.contributions.length,
  ],
  ['round_quorum', 'Learners that close the open round. Only on writers.', ({ round }) => round?.quorum],
]

let processRegistry: Registry | undefined

/** Made once, because its monitors cannot be stopped. */
function processMetrics(): Registry {
  if (!processRegistry) {
    processRegistry = new Registry()
    collectDefaultMetrics({ register: processRegistry })
    // Gauges that are named like counters, which Prometheus's linter refuses. Each is the sum of one that stays.
    for (const what of ['handles', 'requests', 'resources'])
      processRegistry.removeSingleMetric(`nodejs_active_${what}_total`)
  }
  return processRegistry
}

export class Metrics {
  readonly contentType = Registry.PROMETHEUS_CONTENT_TYPE
  readonly #node: WeightSync
  readonly #observer: Observer
  readonly #process = processMetrics()
  readonly #events = new Registry()
  readonly #labelled = new Set<string>()
  /** Starts the series of a model's label. One that starts at 1 hides its first event from `rate`. */
  readonly #startAtZero: (model: string) => void
  readonly #removers: (() => void)[] = []

  /** Counts events from now until `close`. */
  constructor(node: WeightSync, observer: Observer) {
    this.#observer = observer
    this.#node = node
    const registers = [this.#events]
    const counter = (name: string, help: string, ...labelNames: string[]): Counter =>
      new Counter({ name: `weightsync_${name}_total`, help, labelNames, registers })
    const versions = counter('versions', 'Versions that went live.', 'model', 'kind')
    const forks = counter('forks', 'Switches to another branch.', 'model')
    const deltaBytes = counter('version_bytes', 'What those versions cost an up-to-date follower.', 'model')
    const wholeBytes = counter('version_model_bytes', 'What they would have cost as whole copies.', 'model')
    const fetched = counter('fetched_bytes', 'Bytes that this node fetched for them.', 'model')
    const rounds = counter('rounds', 'Merged rounds that went live.', 'model')
    const merged = counter('merged_contributions', 'Contributions in those rounds.', 'model')
    const acks = counter('acks', 'Answers to pushes, and reports on replicated versions.', 'code')
    const problems = counter('problems', 'Refusals, and faults that the node worked around.', 'code')
    const lock = new Histogram({
      name: 'weightsync_lock_seconds',
      help: "How long an update held a model's lock.",
      labelNames: ['model'],
      buckets: [0.0001, 0.0005, 0.001, 0.005, 0.01, 0.05, 0.1, 0.5, 1, 5],
      registers,
    })
    for (const code of ['applied', ...ERROR_CODES]) acks.inc({ code }, 0)
    for (const code of ERROR_CODES) problems.inc({ code }, 0)
    this.#startAtZero = (model) => {
      for (const kind of ['publish', 'merge', 'rollback']) versions.inc({ model, kind }, 0)
      for (const each of [forks, deltaBytes, wholeBytes, fetched, rounds, merged]) each.inc({ model }, 0)
      lock.zero({ model })
    }
    const { models, follows } = node.status()
    for (const name of [...Object.keys(models), ...(follows ?? [])]) this.#label(name)

    this.#on('version', ({ detail: { version, forked, lockMs, fetchedBytes } }) => {
      const model = this.#label(version.model)
      versions.inc({ model, kind: version.kind })
      forks.inc({ model }, Number(forked))
      deltaBytes.inc({ model }, version.bytes)
      wholeBytes.inc({ model }, version.modelBytes)
      fetched.inc({ model }, fetchedBytes)
      rounds.inc({ model }, version.merge ? 1 : 0)
      merged.inc({ model }, version.merge?.contributors.length ?? 0)
      lock.observe({ model }, lockMs / 1000)
    })
    this.#on('ack', ({ detail: { code } }) => acks.inc({ code }))
    this.#on('problem', ({ detail: { code } }) => problems.inc({ code }))
  }

  async render(): Promise<string> {
    return Registry.merge([await this.#state(), this.#events, this.#process]).metrics()
  }

  close(): void {
    for (const remove of this.#removers) remove()
  }

  #on<Type extends keyof NodeEvents>(type: Type, listener: (event: NodeEvents[Type]) => void): void {
    this.#node.addEventListener(type, listener)
    this.#removers.push(() => this.#node.removeEventListener(type, listener))
  }

  #label(model: string): string {
    if (this.#labelled.size < MAX_MODEL_LABELS && !this.#labelled.has(model)) {
      this.#labelled.add(model)
      this.#startAtZero(printable(model))
      if (this.#labelled.size === MAX_MODEL_LABELS) this.#startAtZero('')
    }
    return this.#labelled.has(model) ? printable(model) : ''
  }

  /** A registry for one scrape, so that its gauges come from one status and none outlives its subject. */
  async #state(): Promise<Registry> {
    const seen = await this.#observer.look({ isScrape: true })
    const { status, activity } = seen
    const { peers, traffic } = status
    const registry = new Registry()
    const add = (Kind: typeof Gauge | typeof Counter, name: string, help: string, samples: Sample[]): void => {
      const labelNames = Object.keys(samples[0]?.[0] ?? { model: '' })
      const metric = new Kind({ name: `weightsync_${name}`, help, labelNames, registers: [registry] })
      for (const [labels, value] of samples) if (value !== undefined) metric.inc(labels, value)
    }
    const labelled = Object.keys(status.models).filter((name) => this.#label(name) !== '')
    const models = labelled.map((name) => [name, this.#facts(status, name, activity)] as const)

    add(Gauge, 'info', "This node's mesh and role.", [[{ mesh: status.mesh, role: status.role }, 1]])
    add(Gauge, 'node_info', "This node's name, and the channel that it serves.", [
      [{ name: printable(status.name ?? ''), channel: status.channel ?? '' }, 1],
    ])
    add(Gauge, 'troubles', 'The entries under "Needs attention".', [[{}, troublesOf(seen).length]])
    for (const [name, help, read] of NODE_GAUGES) add(Gauge, name, help, [[{}, read(status)]])
    for (const [name, help, read] of MODEL_GAUGES) {
      const samples = models.map(([model, facts]): Sample => [{ model: this.#label(model) }, read(facts)])
      add(Gauge, name, help, samples)
    }
    const channels = models.flatMap(([model, facts]) =>
      Object.entries(facts.channels)
        .slice(0, MAX_CHANNEL_LABELS)
        .map(([channel, { seq }]): Sample => [{ model: this.#label(model), channel }, seq]),
    )
    add(Gauge, 'model_channel_seq', 'The seq that a channel names.', channels)
    const members = ['reader', 'learner', 'writer'].flatMap((role) =>
      [true, false].map((online): Sample => {
        const matching = peers.filter((peer) => peer.role === role && peer.online === online)
        return [{ role, state: online ? 'online' : 'offline' }, matching.length]
      }),
    )
    add(Gauge, 'members', 'The other members.', members)
    add(Counter, 'stream_bytes_total', 'Bytes on WeightSync streams.', [
      [{ direction: 'sent' }, traffic.sent],
      [{ direction: 'received' }, traffic.received],
    ])
    add(Counter, 'archive_bytes_total', 'Bytes to and from the archive.', [
      [{ direction: 'read' }, status.archive?.traffic.read],
      [{ direction: 'written' }, status.archive?.traffic.written],
    ])
    return registry
  }

  #facts(status: NodeStatus, name: string, activity: Activity[]): ModelFacts {
    const { time, step } = this.#node.model(name).version ?? {}
    const followers = status.peers.filter(({ online }) => online)
    const { round, rollbacks = [] } = activity.find(({ model }) => model === name) ?? {}
    return {
      ...status.models[name],
      time,
      step,
      archiveLag: status.archive?.models[name]?.lag,
      followerLags: followers.flatMap(({ behind }) => behind.find(({ model }) => model === name)?.lag ?? []),
      followersNotServing: followers.filter(({ faults }) =>
        faults.some(({ model, code }) => model === name && code === 'not_serving'),
      ).length,
      rolledBack: serversOf(name, status).filter(({ version }) => version && undoerOf(version.seq, rollbacks)).length,
      round: round ?? (status.role === 'writer' ? { contributions: [], missing: [], refused: [] } : undefined),
    }
  }
}
