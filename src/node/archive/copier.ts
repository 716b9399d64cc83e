import { EventEmitter } from 'node:events'
import { WeightSyncError } from '../../errors.js'
import { beats, nameOf, refOf, sizeOf, type VersionRecord } from '../../history/records/model-records.js'
import { idOf } from '../../history/records/record.js'
import { endOf, piecesOf, type Route, type WholeRoute } from '../../history/records/route.js'
import type { ChannelRecord } from '../../history/records/rules.js'
import type { Holding } from '../replica/holding.js'
import type { Archive } from './archive.js'
import { copyPieces } from './copy-pieces.js'
import type { DecisionCopier } from './decision-copier.js'
import { Errand, type Work } from './errand.js'
import { eachAtOnce } from './objects.js'
import type { Stock } from './stock.js'

/** How often it checks that the archive still has all that it was given. */
const STOCK_EVERY_MS = 600_000
/** Another writer that is online gets so long to copy its own version. */
const AUTHOR_FIRST_MS = 30_000
const SNAPSHOT_AGAIN_MS = 30_000

export interface CopierNeeds extends Holding {
  archive: Archive
  decisionCopier: DecisionCopier
}

/** Copies one model's head and channels to the archive, and removes there what they no longer need. */
export class Copier extends EventEmitter<{ copied: [head: VersionRecord] }> implements Work {
  readonly name: string
  readonly model: string
  readonly errand: Errand
  readonly #needs: CopierNeeds
  /** It holds for as long as nobody else moves the archive's head, and the roster stays. */
  #known: { stock: Stock; after: number; head: string | undefined; rosters: unknown; until: number } | undefined
  #behindSince: number | undefined
  #snapshotFailedAt = -Infinity
  /** A snapshot whose pieces are being sent beside the passes, or have been. */
  #snapshot: { route: WholeRoute; isSent: boolean } | undefined

  constructor(needs: CopierNeeds) {
    super()
    this.#needs = needs
    this.model = needs.replica.model
    this.name = `copy ${this.model}`
    this.errand = new Errand(needs, this)
    needs.replica.on('stored', () => this.errand.soon())
  }

  isOwed(): boolean {
    return this.#isAhead || this.#channels().some((channel) => !this.#needs.archive.catalogue.has(channel))
  }

  dueAt(): number {
    const { clock, peer, noticeboard } = this.#needs
    const head = this.#head
    this.#behindSince = this.#isAhead ? (this.#behindSince ?? clock.now()) : undefined
    if (!head) return Infinity
    const isAuthorOnline = head.author !== peer && noticeboard.online().some((other) => other.peer === head.author)
    if (this.#behindSince !== undefined) return this.#behindSince + (isAuthorOnline ? AUTHOR_FIRST_MS : 0)
    const isDue = this.isOwed() || this.#snapshot?.isSent || this.#unsentSnapshot()
    return isDue || !this.#isKnown ? -Infinity : (this.#known?.until ?? -Infinity)
  }

  async pass(isLast: boolean): Promise<void> {
    const { clock, authority, deletions, archive, decisionCopier } = this.#needs
    if (this.#head) await archive.look()
    const head = this.#head
    if (!head) return
    const sent = this.#snapshot?.isSent ? this.#snapshot.route : undefined
    if (sent) this.#snapshot = undefined
    const takesStock = isLast || !!sent || !this.#isKnown || clock.now() >= (this.#known?.until ?? 0)
    const facts = { after: head.after, head: this.#archivedId, rosters: authority.rosters }
    const known =
      !takesStock && this.#known
        ? this.#known
        : { ...facts, stock: await archive.shelfOf(head).takeStock(), until: clock.now() + STOCK_EVERY_MS }
    this.#known = known
    try {
      await this.#copyAll(head, sent, known)
    } catch (error) {
      known.until = -Infinity
      if (!deletions.covers(head)) throw error
    }
    const deletion = deletions.covers(head) && deletions.of(this.model)
    if (deletion) return decisionCopier.purgeAgain(deletion)
    await this.#trim(known.stock, takesStock)
    if (!isLast) this.#sendSnapshot(known.stock)
  }

  /** Its own, if others would take it. */
  get #head(): VersionRecord | undefined {
    const { authority, identity, deletions, history } = this.#needs
    const { head } = history
    return head && identity.follows(this.model) && authority.mayBeHead(head) && !deletions.covers(head)
      ? head
      : undefined
  }

  get #archivedId(): string | undefined {
    const archived = this.#needs.archive.headOf(this.model)
    return archived && idOf(archived)
  }

  get #isAhead(): boolean {
    const [head, archived] = [this.#head, this.#needs.archive.headOf(this.model)]
    return head !== undefined && beats(refOf(head), archived && refOf(archived))
  }

  get #isKnown(): boolean {
    const { head, after, rosters } = this.#known ?? {}
    return after === this.#head?.after && head === this.#archivedId && rosters === this.#needs.authority.rosters
  }

  #channels(): ChannelRecord[] {
    return this.#head ? this.#needs.channels.of(this.model) : []
  }

  #ownRoute(id: string): WholeRoute | undefined {
    const { authority, history } = this.#needs
    return history.route(id, { intact: true, usesSnapshot: (snapshot) => authority.vouchesFor(snapshot) })
  }

  async #copyAll(
    head: VersionRecord,
    sent: WholeRoute | undefined,
    known: { stock: Stock; head: string | undefined; until: number },
  ): Promise<void> {
    const { pieces, archive, history } = this.#needs
    const { stock } = known
    const copy = async (route: Route | undefined): Promise<void> => {
      if (route) await this.#copyRoute(stock, route)
      // That checks the copy, and removes what it has made spare.
      if (route?.base) known.until = -Infinity
    }
    const archived = archive.headOf(this.model)
    const isBest = !archived || !beats(refOf(archived), refOf(head))
    if (isBest) {
      await copy(this.#lackingFor(stock, head))
      if (!stock.route(idOf(head))) {
        // A fast writer may have reclaimed it by now. The next pass takes the newer head.
        if (this.#head !== head) return
        const message = `This node has no whole and signed copy of ${nameOf(head)} to archive. Publish a new version.`
        throw new WeightSyncError('damaged', message)
      }
      await archive.change((catalogue) => catalogue.add(head))
      known.head = idOf(head)
      this.#behindSince = undefined
      if (!archived || idOf(archived) !== idOf(head)) this.emit('copied', head)
    }
    for (const channel of this.#channels()) {
      const version = history.retained.get(channel.promotions[0].version?.id ?? '')?.version
      if (version) await copy(this.#lackingFor(stock, version))
      await archive.change((catalogue) => catalogue.add(channel))
    }
    const state = head.merge?.state?.pieces
    if (isBest && state && pieces.hasAll(state)) await copyPieces(this.#needs, stock, head, state)
    if (sent?.base.after === head.after && piecesOf(sent).every((piece) => stock.hasPiece(piece)))
      await this.#copyRoute(stock, sent)
  }

  /** The deltas from a version that the archive can rebuild, unless a whole copy is less. Nothing if it needs none. */
  #lackingFor(stock: Stock, version: VersionRecord): Route | undefined {
    const { pieces, history } = this.#needs
    const whole = this.#ownRoute(idOf(version))
    const mostBytes = whole ? sizeOf(piecesOf(whole)) : Infinity
    const deltas: VersionRecord[] = []
    for (let [id, bytes] = [idOf(version), 0]; !stock.route(id); id = deltas[0].parent as string) {
      const { version: at, payload } = history.retained.get(id) ?? {}
      bytes += sizeOf(at?.pieces ?? [])
      if (!at?.delta || !payload || !pieces.hasAll(at.pieces) || bytes > mostBytes) return whole
      deltas.unshift(at)
    }
    return deltas.length > 0 ? { base: undefined, deltas } : undefined
  }

  /** Pieces first, so that no record names what is not there. */
  async #copyRoute(stock: Stock, route: Route): Promise<void> {
    const shelf = this.#needs.archive.shelfOf(endOf(route))
    await copyPieces(this.#needs, stock, endOf(route), piecesOf(route))
    const records = [route.base ?? [], route.snapshot ?? [], route.deltas].flat()
    await eachAtOnce(records, async (record) => stock.hasRecord(record) || shelf.putRecord(stock, record))
  }

  /** Objects are removed only by a stock that has just been taken. */
  async #trim(stock: Stock, isFresh: boolean): Promise<void> {
    const { archive } = this.#needs
    const best = archive.headOf(this.model)
    if (!best || best.after !== this.#known?.after || !stock.route(idOf(best))) return
    const heads = await archive.change(async (catalogue) => {
      await catalogue.trimDecisions()
      return catalogue.trimHeads(best)
    })
    // A channel that has yet to be copied may still name another version there.
    if (!isFresh || this.#channels().some((channel) => !archive.catalogue.has(channel))) return
    const promoted = this.#channels().flatMap(({ promotions }) => promotions[0].version ?? [])
    const spare = stock.spare(heads, promoted)
    stock.forget(spare)
    await archive.shelfOf(best).remove(spare)
  }

  /** The head's own snapshot, if the archive reaches the head only from an older one. */
  #unsentSnapshot(): WholeRoute | undefined {
    if (this.#snapshot || this.#needs.clock.now() < this.#snapshotFailedAt + SNAPSHOT_AGAIN_MS) return undefined
    const id = this.#head && idOf(this.#head)
    const [own, theirs] = id && id === this.#archivedId ? [this.#ownRoute(id), this.#known?.stock.route(id)] : []
    return own && theirs && own.base.seq > theirs.base.seq ? { ...own, deltas: [] } : undefined
  }

  /** It may take minutes, in which the next heads must not wait. */
  #sendSnapshot(stock: Stock): void {
    const { clock, tasks, archive } = this.#needs
    const route = this.#unsentSnapshot()
    if (!route) return
    const snapshot = { route, isSent: false }
    this.#snapshot = snapshot
    const sent = (): void => {
      snapshot.isSent = true
      this.errand.soon()
    }
    const failed = (error: unknown): void => {
      this.#snapshot = undefined
      this.#snapshotFailedAt = clock.now()
      archive.setFault(`snapshot ${this.model}`, error, { model: this.model, ms: 2 * SNAPSHOT_AGAIN_MS })
    }
    tasks.spawn(copyPieces(this.#needs, stock, route.base, piecesOf(route)).then(sent, failed))
  }
}
