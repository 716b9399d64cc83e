import type { Clock } from '../../clock.js'
import { hasCode, quote, WeightSyncError } from '../../errors.js'
import { type Base, parseBase } from '../../history/records/base.js'
import { nameOf, type VersionRecord } from '../../history/records/model-records.js'
import { idOf } from '../../history/records/record.js'
import type { ModelHistory } from '../../history/store/model-history.js'
import type { Neighbours } from '../mesh/neighbours.js'
import type { Opened } from '../replica/holder.js'
import type { Replica } from '../replica/replica.js'
import { type Changes, withSignals } from '../runtime/waiting.js'

const SETTLE_MS = 3000

interface BasesNeeds {
  clock: Clock
  changes: Changes
  neighbours: Pick<Neighbours, 'settled'>
  histories: ReadonlyMap<string, ModelHistory>
  use<T>(model: string, work: (services: { replica: Replica }) => Promise<T>): Promise<T>
  /** Whether the model's follower is after a head, and has met no trouble yet. */
  isFetching(model: string): boolean
}

/** All of a node's models, as the bases of others. */
export class Bases {
  readonly #needs: BasesNeeds
  /** For each model that waits for its base, the base's model. */
  readonly #waiting = new Map<string, string>()

  constructor(needs: BasesNeeds) {
    this.#needs = needs
  }

  /** The retained version that a user means by `MODEL` or `MODEL@VERSION`. */
  async resolve(text: string): Promise<VersionRecord> {
    const { histories } = this.#needs
    const { model, version: given } = parseBase(text, (name) => histories.get(name)?.head !== undefined)
    const history = histories.get(model) as ModelHistory
    const selector = given === undefined || /^\d+$/.test(given) ? given : (history.pins.get(given) ?? given)
    const unknown = (error: unknown): never => {
      if (!hasCode(error, 'bad_argument') || /^[0-9a-f]{4,}$/i.test(given ?? '')) throw error
      const message = `The base ${quote(text)} names no version of ${quote(model)}. Give a seq, the start of an id, or a pin.`
      throw new WeightSyncError('not_found', message)
    }
    const version =
      selector === undefined ? (history.head as VersionRecord) : await history.branch.resolve(selector).catch(unknown)
    if (history.baseOf(idOf(version))) return version
    throw new WeightSyncError(
      'gone',
      `The base, ${nameOf(version)}, is not retained on this node. Name a version that \`log\` shows as retained, or publish without a base.`,
    )
  }

  /** A retained version with the base's weights, if possible the head, which need not be rebuilt. */
  find({ model, checksum }: Base): VersionRecord | undefined {
    const history = this.#needs.histories.get(model)
    if (!history?.head) return undefined
    const versions = [history.head, ...[...history.retained.values()].map(({ version }) => version)]
    return versions.find((version) => version.checksum === checksum && history.baseOf(idOf(version)))
  }

  /** A node that has just connected may hear of a model before it hears of that model's base. */
  async hearOf(base: Base, signal: AbortSignal): Promise<void> {
    const { clock, changes, neighbours } = this.#needs
    if (neighbours.settled || this.find(base)) return
    const deadline = { clock, ms: SETTLE_MS, error: () => new Error('Going on without waiting any longer.') }
    await withSignals(
      [signal],
      (waiting) => changes.until(() => neighbours.settled || undefined, waiting),
      deadline,
    ).catch(() => signal.throwIfAborted())
  }

  /** Whether this node may be fetching the base right now, in a way that `model` can wait for. */
  isComing(base: Base, model: string): boolean {
    const { histories, isFetching } = this.#needs
    for (let next: string | undefined = base.model; next !== undefined; next = this.#waiting.get(next))
      if (next === model) return false
    return (histories.get(base.model)?.head?.seq ?? 0) < base.version.seq && isFetching(base.model)
  }

  /** As `find`, once the base is no longer coming. */
  async waitFor(base: Base, model: string, signal: AbortSignal): Promise<VersionRecord | undefined> {
    if (this.find(base) || !this.isComing(base, model)) return this.find(base)
    this.#waiting.set(model, base.model)
    await this.#needs.changes
      .until(() => !this.isComing(base, model) || undefined, signal)
      .finally(() => this.#waiting.delete(model))
    return this.find(base)
  }

  open(version: VersionRecord, signal: AbortSignal): Promise<Opened> {
    return this.#needs.use(version.model, ({ replica }) => replica.open(version, { signal }))
  }
}
