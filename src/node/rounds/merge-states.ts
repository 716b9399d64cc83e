import { hasCode, WeightSyncError } from '../../errors.js'
import { readAll } from '../../history/content/payload.js'
import { storedPieces } from '../../history/content/replay.js'
import { keepsWeights, nameOf, type VersionRecord } from '../../history/records/model-records.js'
import { keyOfState, type MergeState } from '../../history/store/carry-box.js'
import { JobQueue } from '../../job-queue.js'
import type { BackgroundJob } from '../runtime/tasks.js'
import { MAX_KEPT_MERGED } from './open-round.js'
import type { RoundNeeds } from './rounds.js'
import { WRITERS_OFFERED } from './rules.js'

const RETRY_MS = 10_000

/** What the next merge goes on from. */
export interface Inheritance {
  /** The merges since weights were last published. */
  rounds: number
  state?: MergeState
}

/** Keeps the momentum and remainders of the last merge on each writer that may make the next. */
export class MergeStates {
  readonly #needs: RoundNeeds
  readonly #queue = new JobQueue()
  readonly #following: BackgroundJob

  constructor(needs: RoundNeeds) {
    this.#needs = needs
    const { tasks, replica } = needs
    this.#following = tasks.job(() => this.#follow())
    replica.on('settled', (head) => {
      if (head.merge || replica.history.contributions.carried.states().length > 0) this.#following.now()
    })
  }

  /** A state that no member in reach has whole is reported, and left behind. */
  async inherit(): Promise<Inheritance> {
    const { problems, pieces, replica } = this.#needs
    const { version, state } = await this.#last()
    const rounds = version?.merge?.number ?? 0
    if (!version || !state) return { rounds }
    const check = async (): Promise<void> => {
      await this.#fetch(state)
      await readAll(state.pieces, storedPieces(pieces))
    }
    try {
      // A piece that the first try finds damaged is fetched by the second.
      await check().catch((error: unknown) => (hasCode(error, 'damaged') ? check() : Promise.reject(error)))
      return { rounds, state }
    } catch (error) {
      if (!hasCode(error, 'damaged', 'unavailable', 'gone', 'unreachable', 'stalled')) throw error
      const message = `No member in reach has the momentum and remainders of ${nameOf(version)}, so the next merge begins them afresh.`
      problems.report(new WeightSyncError('unavailable', message, { cause: error }), { model: replica.model })
      await replica.history.contributions.carried.drop(keyOfState(state))
      return { rounds }
    }
  }

  /** The merge whose weights the head has, if there is one. */
  async #last(): Promise<{ version?: VersionRecord; state?: MergeState }> {
    for await (const version of this.#needs.replica.history.branch.walk()) {
      if (keepsWeights(version)) continue
      return { version, ...(version.merge?.state && { state: { seq: version.seq, ...version.merge.state } }) }
    }
    return {}
  }

  async #follow(): Promise<void> {
    const { peer, policies, replica } = this.#needs
    const { carried } = replica.history.contributions
    const { version, state } = await this.#last()
    carried.neededFrom = state?.seq ?? (version?.seq ?? 0) + 1
    const newestFirst = carried.states().sort((a, b) => b.seq - a.seq)
    for (const old of newestFirst.slice(MAX_KEPT_MERGED)) await carried.drop(keyOfState(old))
    if (!state || !policies.writers(replica.model).slice(0, WRITERS_OFFERED).includes(peer)) return
    // Only a merge can tell whether the state is missed, and it says so.
    await this.#fetch(state).catch(() => this.#following.within(RETRY_MS))
  }

  #fetch(state: MergeState): Promise<void> {
    const { pieces, room, suppliers, transfers, replica } = this.#needs
    const { model } = replica
    const { carried } = replica.history.contributions
    return this.#queue.run(async () => {
      if (carried.state(state) && pieces.hasAll(state.pieces)) return
      const reservation = room.reservation({
        purpose: "Storing a merge's momentum and remainders",
        needsSnapshot: false,
      })
      const plan = { model, pieces: state.pieces, suppliers: () => suppliers.of(model), direct: true }
      await transfers.run(plan, reservation, async (transfer) => {
        await transfer.stored(state.pieces)
        await reservation.forRecords(carried.bytesOf(state), () => carried.keep(state))
      })
    })
  }
}
