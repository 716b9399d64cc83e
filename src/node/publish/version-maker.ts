import { hasCode, invariant, quote, WeightSyncError } from '../../errors.js'
import { writeDifference } from '../../history/content/difference.js'
import { encodeLayout } from '../../history/content/layout-piece.js'
import { storedPieces } from '../../history/content/replay.js'
import {
  payloadOf,
  refOf,
  sizeOf,
  type VersionRecord,
  type VersionRef,
  versionSchema,
} from '../../history/records/model-records.js'
import { checkForm, idOf } from '../../history/records/record.js'
import { stepTo } from '../../history/records/route.js'
import type { Selector } from '../../history/store/branch.js'
import type { Reservation } from '../../history/store/reservation.js'
import { checksumOf } from '../../weights/codecs/checksum.js'
import type { Pacing } from '../../weights/pacing.js'
import type { Loaded, Staging } from '../replica/holder.js'
import type { Holding } from '../replica/holding.js'
import type { Turn } from '../replica/replica.js'
import { withSignals } from '../runtime/waiting.js'
import { type Content, encodeDelta, encodeWhole } from './encode.js'
import { checkExpected, checkSize } from './guards.js'
import { storeFiles } from './next-files.js'
import { lackOf, requireLayoutOf, standInFor } from './predecessor.js'
import type { PreviewSender, SentPreview } from './preview-sender.js'
import type { Proposal, Propose } from './proposal.js'

export interface MakeOptions extends Pick<Pacing, 'onBytes'> {
  signal: AbortSignal
  expect?: Selector
  /** Whether the source can be read again, after the live weights turn out to need mending. */
  rereadable: boolean
  /** The records up to a higher head, whose weights are not here. The version then follows that, as a whole copy. */
  ahead?(): readonly VersionRecord[]
  /** Whether the proposal may have any tensors, whatever the version that it follows has. */
  newLayout?: boolean
}

interface VersionMakerNeeds extends Holding {
  sender: PreviewSender
}

/** Makes the next version: encodes it against the head, signs it, and hands it to the replica. */
export class VersionMaker {
  readonly #needs: VersionMakerNeeds

  constructor(needs: VersionMakerNeeds) {
    this.#needs = needs
  }

  make(propose: Propose, options: MakeOptions): Promise<VersionRecord> {
    const { tasks, replica, readers } = this.#needs
    const { promise, resolve, reject } = Promise.withResolvers<VersionRecord>()
    const attempt = async (turn: Turn): Promise<VersionRecord> => {
      const ahead = options.ahead?.() ?? []
      const last = ahead.at(-1) ?? replica.history.head
      checkExpected(replica.model, last, options.expect)
      let whyNot: unknown
      // A head that is lost for good can still be followed by a whole copy.
      const head = await turn.openHead(options.signal).catch((error: unknown) => {
        const isLost = replica.isStranded || hasCode(error, 'damaged', 'gone')
        if (!isLost || !options.ahead || hasCode(error, 'io_error', 'stopped', 'broken_invariant')) throw error
        whyNot = error
        return undefined
      })
      let base: Proposal['base']
      try {
        const lacking = !head || ahead.length > 0 ? last : undefined
        const lack = lacking && ((ahead.length === 0 && whyNot) || lackOf(lacking, this.#needs))
        const fitted = lacking ? await standInFor(lacking, lack, this.#needs.stored.reader(options.signal)) : head
        const proposal = await propose(fitted, last)
        if (!('source' in proposal)) return lacking ? Promise.reject(lack) : proposal
        base = proposal.base
        if (lacking && !fitted && !options.newLayout) requireLayoutOf(lacking, proposal.source.layout)
        return await this.#make(proposal, head, ahead, turn, options, reject)
      } catch (error) {
        // A file that this node has never had is no damage to its store.
        const isUnfetched = ahead.length > 0 && hasCode(error, 'damaged') && error.details.kept
        throw isUnfetched ? new WeightSyncError('unavailable', error.message) : error
      } finally {
        base?.release()
        head?.release()
      }
    }
    const job = (turn: Turn): Promise<VersionRecord> =>
      attempt(turn).catch(async (error: unknown) => {
        if (hasCode(error, 'checksum_mismatch', 'damaged') && (await turn.mend()) && options.rereadable)
          return attempt(turn)
        throw error
      })
    // The job may outlive the call, when readers keep its version pending.
    tasks.spawn(
      withSignals([options.signal, readers.stuck], (waiting) => replica.inTurn(job, waiting)).then(resolve, reject),
    )
    return promise
  }

  async #make(
    proposal: Proposal,
    current: Loaded | undefined,
    ahead: readonly VersionRecord[],
    turn: Turn,
    { signal, onBytes }: MakeOptions,
    onPending: (error: unknown) => void,
  ): Promise<VersionRecord> {
    const { clock, workers, pieces, room, replica, serving, stored, holder, sender } = this.#needs
    const {
      model,
      history: { head },
    } = replica
    const { layout } = proposal.source
    const last = ahead.at(-1) ?? head
    const { follows, after } = this.#nextPlace(last)
    const parent = current?.source.layout === layout && ahead.length === 0 ? current : undefined
    const purpose = `Publishing a version of ${quote(model)}`
    const incoming = { model, modelBytes: layout.bytes }
    const reservation = room.reservation({ purpose, incoming, needsSnapshot: !!parent && !proposal.freesRoom })
    // A follower could not tell from lists that the version has the pieces of its preview. With a base it needs fewer.
    const hasPreview = ahead.length === 0 && !reservation.mayList(layout.bytes) && !proposal.recodes && !proposal.base
    let preview: SentPreview | undefined
    let staging: Staging | undefined
    try {
      checkSize(layout)
      const files = await storeFiles(proposal.files ?? last?.files ?? [], proposal.keptFiles, {
        pieces,
        reservation,
        read: stored.reader(signal),
      })
      const isStored = parent && pieces.has(parent.version.layout.hash)
      const layoutPiece = isStored ? parent.version.layout : await reservation.add(encodeLayout(layout))
      if (hasPreview) preview = sender.begin(layout.bytes, parent ? undefined : layoutPiece)
      if (!serving.isApart) staging = await (parent ? holder.stageDelta(purpose) : holder.stageWhole(layout, purpose))
      const destination = { reservation, staging, coding: { clock, workers, signal, onBytes, streaming: preview } }
      const { blockSums, ...content } = await (parent
        ? encodeDelta(parent, proposal, destination)
        : encodeWhole(current, proposal, destination))
      await proposal.check?.(blockSums)
      await staging?.prepare(blockSums)
      const named = await reservation.listed(content.pieces, layout.bytes)
      await reservation.flush()
      const base = await this.#storeDifference(proposal, content, reservation, signal)
      const completion = await proposal.complete?.()
      signal.throwIfAborted()
      invariant(replica.history.head === head, 'the head stays where it is during a turn')
      invariant(!parent || (head && idOf(parent.version) === idOf(head)), 'a delta is made against its parent')
      const version = await this.#sign(proposal, last, follows, {
        ...content,
        layout: layoutPiece,
        pieces: completion?.pieces ?? named,
        base,
        after,
        files,
        modelBytes: layout.bytes,
        checksum: checksumOf(blockSums),
      })
      await turn.advance({
        records: [...ahead, version],
        route: stepTo(version),
        staged: staging,
        reservation,
        fetchedBytes: 0,
        onPending,
      })
      return version
    } finally {
      preview?.end(replica.history.head !== head)
      staging?.discard()
      await reservation.release()
    }
  }

  /** A model that is published again after its deletion goes on counting, and says that it knows of that. */
  #nextPlace(head: VersionRecord | undefined): { follows: VersionRef | undefined; after: number } {
    const { deletions, replica } = this.#needs
    const deletion = deletions.of(replica.model)
    if (!head) return { follows: deletion?.last, after: deletion?.counter ?? 0 }
    if (!deletions.covers(head)) return { follows: refOf(head), after: head.after }
    throw new WeightSyncError('busy', `Model ${quote(replica.model)} is being deleted. Publish again to start it anew.`)
  }

  /** The upload could be read only once, so the weights now come from their own pieces. */
  async #storeDifference(
    { source: { layout }, base }: Proposal,
    content: Pick<Content, 'pieces'>,
    reservation: Reservation,
    signal: AbortSignal,
  ): Promise<VersionRecord['base']> {
    if (!base) return null
    const { clock, workers, pieces } = this.#needs
    const whole = { layout, pieces: content.pieces, read: storedPieces(pieces) }
    const named = await writeDifference(whole, base, reservation, { clock, workers, signal }).finally(base.release)
    await reservation.flush()
    return named ?? null
  }

  async #sign(
    proposal: Proposal,
    head: VersionRecord | undefined,
    follows: VersionRef | undefined,
    content: Omit<Content, 'blockSums'> &
      Pick<VersionRecord, 'layout' | 'base' | 'after' | 'files' | 'modelBytes' | 'checksum'>,
  ): Promise<VersionRecord> {
    const { clock, identity, replica } = this.#needs
    const { model } = replica
    identity.requireRole('writer', 'publish')
    const inherited = new Set(head && payloadOf(head, []).map(({ hash }) => hash))
    const version = await replica.sign<VersionRecord>({
      type: 'version',
      model,
      seq: (follows?.seq ?? 0) + 1,
      parent: follows?.id ?? null,
      time: Math.max(0, clock.date()),
      ...content,
      extraBytes: sizeOf([content.layout, ...content.files].filter(({ hash }) => !inherited.has(hash))),
      credential: identity.credential,
      ...{ kind: 'publish', step: null, metadata: {}, push: null, restores: null, merge: null },
      ...(head?.buffers && head.layout.hash === content.layout.hash && { buffers: head.buffers }),
      ...proposal.facts(),
    })
    return checkForm(versionSchema, version, 'The new version')
  }
}
