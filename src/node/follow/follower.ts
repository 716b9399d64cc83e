import { toWeightSyncError } from '../../errors.js'
import { beats, type PieceRef, refOf, type VersionRef } from '../../history/records/model-records.js'
import { idOf } from '../../history/records/record.js'
import type { ModelStatus } from '../api.js'
import type { Member } from '../members/member.js'
import type { Network } from '../network.js'
import type { Replica } from '../replica/replica.js'
import { Chore, withSignals } from '../runtime/waiting.js'
import { withTransfer } from '../transfer/transfer.js'
import { CatchUp, type Target } from './catch-up.js'

const RETRY_MS = { first: 200, most: 10_000 }
const MAX_GIVEN = 8

/** Chooses which head to go after, among those that members have, and keeps trying. */
export class Follower {
  transfer: ModelStatus['transfer'] = null
  readonly #network: Network
  readonly #replica: Replica
  readonly #onProgress: (done: number, total: number) => void
  readonly #chore: Chore
  readonly #failures = new Map<string, { count: number; after: number; refused: boolean }>()
  readonly #given = new Map<string, NonNullable<Target['given']>>()
  #aim: VersionRef | undefined

  constructor(network: Network, replica: Replica, onProgress: (done: number, total: number) => void) {
    this.#network = network
    this.#replica = replica
    this.#onProgress = onProgress
    this.#chore = new Chore(network.core, () => this.#follow())
  }

  /** Call it when members' heads may have changed. */
  review(given?: Target['given']): void {
    if (given) this.#given.set(idOf(given.version), given)
    if (this.#given.size > MAX_GIVEN) this.#given.delete(this.#given.keys().next().value as string)
    this.#chore.now()
  }

  /** Something has changed that may let a failed attempt succeed. */
  retry(): void {
    for (const failure of this.#failures.values()) failure.after = 0
    this.review()
  }

  /** The best head of an online member, leaving out those that this node has refused. */
  get best(): VersionRef | undefined {
    return this.#heads().find(({ id }) => !this.#failures.get(id)?.refused)
  }

  /** The head that it is fetching, unless that has failed before. */
  get firstAttempt(): VersionRef | undefined {
    return this.#aim && !this.#failures.has(this.#aim.id) ? this.#aim : undefined
  }

  /** For repairs: these pieces, from whoever follows the model. */
  async fetch(pieces: PieceRef[], signal?: AbortSignal): Promise<void> {
    const plan = {
      model: this.#replica.model,
      pieces,
      suppliers: () => this.#suppliers(),
      direct: true,
      purpose: 'A repair',
    }
    await withSignals([this.#network.core.signal, signal], (either) =>
      withTransfer(this.#network, plan, either, async (transfer) => {
        const outcomes = await Promise.allSettled(pieces.map((piece) => transfer.stored([piece])))
        await this.#network.core.store.pieces.sync()
        for (const outcome of outcomes) if (outcome.status === 'rejected') throw outcome.reason
      }),
    )
  }

  #headOf(member: Member): VersionRef | null | undefined {
    return member.positions.get(this.#replica.model)?.position.head
  }

  /** Best first. */
  #heads(): VersionRef[] {
    const heads = this.#network.board.followers(this.#replica.model).flatMap((member) => this.#headOf(member) ?? [])
    return [...new Map(heads.map((head) => [head.id, head])).values()].sort((a, b) => (beats(a, b) ? -1 : 1))
  }

  #suppliers(version?: VersionRef): string[] {
    const { board, exchange } = this.#network
    const rank = (member: Member): number =>
      (exchange.links.has(member.peer) ? 0 : 2) + (this.#headOf(member)?.id === version?.id ? 0 : 1)
    return board
      .followers(this.#replica.model)
      .filter((member) => {
        const head = this.#headOf(member)
        return head && (!version || head.id === version.id || head.seq > version.seq) && exchange.nextHop(member.peer)
      })
      .sort((a, b) => rank(a) - rank(b))
      .map(({ peer }) => peer)
  }

  async #candidates(): Promise<VersionRef[]> {
    const { history, live } = this.#replica
    const { authority } = this.#network.core
    const own = history.head && refOf(history.head)
    const heads = this.#heads()
    if (!history.head || !authority.isPastCutoff(history.head))
      return heads.filter((head) => beats(head, own) || (!live && head.id === own?.id))
    // The head's author has lost its role, so any other head is better, and at worst an earlier one of this node's own.
    for await (const version of history.branch.walk()) {
      if (authority.isPastCutoff(version)) continue
      heads.push(refOf(version))
      break
    }
    return heads.filter(({ id }) => id !== own?.id).sort((a, b) => (beats(a, b) ? -1 : 1))
  }

  async #follow(): Promise<void> {
    const { core } = this.#network
    const replica = this.#replica
    const candidates = await this.#candidates()
    for (const id of this.#failures.keys())
      if (!candidates.some((candidate) => candidate.id === id)) this.#failures.delete(id)
    if (candidates.length === 0 && replica.live && replica.problem?.code !== 'pending') replica.setProblem(undefined)
    const waitFor = ({ id }: VersionRef): number => (this.#failures.get(id)?.after ?? 0) - performance.now()
    const version = candidates.find((candidate) => waitFor(candidate) <= 0)
    if (!version) {
      if (candidates.length > 0) this.#chore.within(Math.min(...candidates.map(waitFor)))
      return
    }
    const given = this.#given.get(version.id)
    this.#given.delete(version.id)
    const onBytes = (done: number, total: number): void => {
      this.transfer = { seq: version.seq, done, total }
      this.#onProgress(done, total)
    }
    this.#aim = version
    const before = replica.live
    let refused = false
    try {
      await new CatchUp(this.#network, replica, {
        version,
        given,
        onBytes,
        suppliers: () => this.#suppliers(version),
      }).run()
    } catch (cause) {
      if (core.signal.aborted) return
      const error = toWeightSyncError(cause)
      refused = ['revoked', 'forbidden', 'bad_signature', 'bad_record', 'wrong_mesh'].includes(error.code)
      // The first miss of a member that has just left, or of a route not yet learnt, is no news.
      if (error.code !== 'unreachable' || this.#failures.has(version.id)) replica.setProblem(error)
    } finally {
      this.#aim = undefined
      this.transfer = null
      replica.history.expectedBytes = 0
    }
    if (replica.live === before) {
      const count = this.#failures.get(version.id)?.count ?? 0
      const after = performance.now() + Math.min(RETRY_MS.most, RETRY_MS.first * 2 ** count)
      this.#failures.set(version.id, { count: count + 1, after, refused })
    }
    core.changes.notify()
    this.#chore.now()
  }
}
