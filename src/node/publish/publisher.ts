// Makes the next version: diff against the head, store, sign, commit, apply.
import { checkCompanions } from '../../checkpoints/companions.js'
import { hasCode, quote, WeightSyncError } from '../../errors.js'
import {
  checkChecksum,
  encodeLayout,
  type Pass,
  wholeBytes,
  writeDelta,
  writeWhole,
} from '../../history/content/payload.js'
import {
  MAX_METADATA_BYTES,
  type PieceRef,
  payloadOf,
  sizeOf,
  type VersionRecord,
  versionSchema,
} from '../../history/records/model-records.js'
import { type Body, checkForm, idOf, sortBy } from '../../history/records/record.js'
import { parseSelector, type Selector } from '../../history/store/branch.js'
import type { Reservation } from '../../history/store/reservation.js'
import { hasNonFinite, UNCHANGED } from '../../weights/block-codec.js'
import { checksumOf } from '../../weights/checksum.js'
import type { Allowance } from '../../weights/memory.js'
import type { TensorSource } from '../../weights/source.js'
import { Update } from '../../weights/update.js'
import { arrayOf, blockOf, emptyWeights, type Weights, writeBlock } from '../../weights/weights.js'
import type { Core } from '../core.js'
import type { Live, Replica } from '../replica/replica.js'
import { withSignals } from '../runtime/waiting.js'

/** A snapshot is due after this many deltas, or once two or more add up to half the model and to `bytes`. */
const SNAPSHOT_AFTER = { deltas: 100, bytes: 256 * 1024 }

type Facts = Pick<VersionRecord, 'kind' | 'step' | 'metadata' | 'push' | 'restores' | 'merge'>

export interface Proposal {
  /** It becomes a delta if it has the very layout of the live weights, and else a whole copy. */
  source: TensorSource
  /** Asked for once the source has been read. */
  facts(): Partial<Facts>
  /** New companion files, or stored ones. By default the head's. */
  files?: ReadonlyMap<string, Uint8Array> | VersionRecord['files']
  allowNonFinite?: boolean
  /** What the result must come to. */
  checksum?: string
}

export interface Terms extends Pass {
  signal: AbortSignal
  expect?: Selector
  /** Whether the source can be read again, after the live weights turn out to need mending. */
  rereadable: boolean
}

type Content = Pick<VersionRecord, 'delta' | 'pieces' | 'layout'> & { next: Update | Weights }

export function checkMetadata(metadata: Record<string, string> | undefined): void {
  const isText = (text: unknown): boolean => typeof text === 'string' && !/\p{Cs}/u.test(text)
  const entries = Object.entries(metadata ?? {})
  if (!entries.every(([key, value]) => isText(key) && key !== '__proto__' && isText(value))) {
    throw new WeightSyncError('bad_argument', 'Metadata must map names to text. Turn other values into strings.')
  }
  if (Buffer.byteLength(JSON.stringify(entries)) > MAX_METADATA_BYTES) {
    throw new WeightSyncError('too_large', 'Metadata is limited to 64 KiB. Put larger things in a companion file.')
  }
}

function checkExpected(model: string, head: VersionRecord | undefined, expect: Selector | undefined): void {
  if (expect === undefined) return
  const { seq, id } = parseSelector(expect)
  const headId = head ? idOf(head) : ''
  const allDigitsId = typeof expect === 'string' && expect.length >= 6 && headId.startsWith(expect)
  if (allDigitsId || (id === undefined ? seq === (head?.seq ?? 0) : headId.startsWith(id))) return
  throw new WeightSyncError(
    'head_moved',
    `The head of ${quote(model)} is ${head ? `version ${head.seq} (${headId.slice(0, 12)})` : 'empty'}, not ${id?.slice(0, 12) ?? seq}. Nothing was published.`,
    { details: { head: head ? { seq: head.seq, id: headId } : null } },
  )
}

/** Refuses the first NaN or infinity of a tensor that had none. A tensor that is new may have them: masks do. */
function finiteGuard(before: Weights | undefined, allowed: boolean | undefined): (name: string) => void {
  const excused = new Set<string>()
  return (name) => {
    const spec = before?.layout.get(name)
    if (allowed || !before || !spec || excused.has(name)) return
    const blocks = before.layout.blocks.filter(({ tensor }) => tensor.name === (spec.tiedTo ?? name))
    if (!blocks.some((block) => hasNonFinite(spec.dtype, blockOf(before, block)))) {
      throw new WeightSyncError(
        'non_finite',
        `Tensor ${quote(name)} holds NaN or infinity, and did not before. If that is meant, pass --allow-non-finite (allowNonFinite).`,
      )
    }
    excused.add(name)
  }
}

export class Publisher {
  readonly #core: Core
  readonly #replica: Replica

  constructor(core: Core, replica: Replica) {
    this.#core = core
    this.#replica = replica
  }

  /** `propose` runs in this publish's turn. If it gives a version instead, that is the result and nothing is made. */
  publish(
    propose: (live: Live | undefined) => Promise<Proposal | VersionRecord>,
    terms: Terms,
  ): Promise<VersionRecord> {
    const replica = this.#replica
    return new Promise((resolve, reject) => {
      const attempt = async (): Promise<VersionRecord> => {
        checkExpected(replica.model, replica.history.head, terms.expect)
        const proposal = await propose(replica.live)
        return 'source' in proposal ? this.#make(proposal, terms, reject) : proposal
      }
      const job = (): Promise<VersionRecord> =>
        attempt().catch(async (error: unknown) => {
          if (hasCode(error, 'checksum_mismatch') && (await replica.mend()) && terms.rereadable) return attempt()
          throw error
        })
      // The job may outlive the call, when readers keep its version pending.
      const done = withSignals([terms.signal, replica.stuck.signal], (waiting) => replica.queue.run(job, waiting))
      this.#core.spawn(done.then(resolve, reject))
    })
  }

  async #make(proposal: Proposal, pass: Pass, onPending: (error: unknown) => void): Promise<VersionRecord> {
    const { store, memory, signer, credential } = this.#core
    const { model, history, live } = this.#replica
    const { head } = history
    const { layout } = proposal.source
    const purpose = `Publishing a version of ${quote(model)}`
    const reservation = store.reservation(purpose)
    const allowance = memory.allowance(purpose)
    history.expectedBytes = layout.bytes
    try {
      const files = await this.#storeFiles(proposal.files ?? head?.files ?? [], reservation)
      const { next, ...content } = await (live?.weights.layout === layout
        ? this.#diff(live, proposal, reservation, allowance, pass)
        : this.#copy(proposal, reservation, allowance, pass))
      if (proposal.checksum !== undefined) checkChecksum(next.hashes, proposal.checksum, 'the result')
      await reservation.flush()
      pass.signal?.throwIfAborted()

      const inherited = new Set(head && payloadOf(head, []).map(({ hash }) => hash))
      const body: Body<VersionRecord> = {
        type: 'version',
        model,
        seq: (head?.seq ?? 0) + 1,
        parent: head ? idOf(head) : null,
        time: Date.now(),
        modelBytes: layout.bytes,
        checksum: checksumOf(next.hashes),
        ...content,
        files,
        extraBytes: sizeOf([content.layout, ...files].filter(({ hash }) => !inherited.has(hash))),
        credential,
        ...{ kind: 'publish', step: null, metadata: {}, push: null, restores: null, merge: null },
        ...proposal.facts(),
      }
      const version = checkForm(versionSchema, await signer.sign<VersionRecord>(body), 'The new version')
      await this.#replica.advance({ records: [version], payloads: [version], next, fetchedBytes: 0, onPending })
      return version
    } finally {
      history.expectedBytes = 0
      allowance.release()
      await reservation.release()
    }
  }

  async #storeFiles(files: NonNullable<Proposal['files']>, reservation: Reservation): Promise<VersionRecord['files']> {
    if (Array.isArray(files)) {
      await reservation.expect(files)
      return files
    }
    checkCompanions([...files].map(([name, bytes]) => [name, bytes.length]))
    const stored: VersionRecord['files'] = []
    for (const [name, bytes] of files) stored.push({ name, ...(await reservation.add(new Uint8Array(bytes))) })
    return sortBy(stored, ({ name }) => name)
  }

  async #diff(
    { version, weights }: Live,
    proposal: Proposal,
    reservation: Reservation,
    allowance: Allowance,
    pass: Pass,
  ): Promise<Content> {
    const { store, options } = this.#core
    const update = new Update(weights, allowance, options.sharedMemory ?? false)
    const guard = finiteGuard(weights, proposal.allowNonFinite)
    let changed = 0
    let sumSquares = 0
    const pieces = await writeDelta(weights, proposal.source, reservation, pass, (block, bytes, encoded) => {
      if (encoded.nonFinite) guard(block.tensor.name)
      changed += encoded.changed
      sumSquares += encoded.movement
      return update.put(block, encoded.hash, bytes, encoded.codec === UNCHANGED ? 'unchanged' : encoded.patch)
    })
    const layout: PieceRef = store.pieces.has(version.layout.hash)
      ? version.layout
      : await reservation.add(encodeLayout(weights.layout))
    const run = (version.delta?.run ?? 0) + 1
    const runBytes = (version.delta?.runBytes ?? 0) + sizeOf(pieces)
    const isDue =
      run >= SNAPSHOT_AFTER.deltas || (run >= 2 && runBytes >= Math.max(SNAPSHOT_AFTER.bytes, version.modelBytes / 2))
    const movement = Math.min(Number.MAX_VALUE, Math.sqrt(sumSquares)) || 0
    return {
      next: update,
      pieces,
      layout,
      delta: { changed, movement, run: isDue ? 0 : run, runBytes: isDue ? 0 : runBytes },
    }
  }

  async #copy(
    { source, allowNonFinite }: Proposal,
    reservation: Reservation,
    allowance: Allowance,
    pass: Pass,
  ): Promise<Content> {
    allowance.take(source.layout.bytes)
    await reservation.reserve(wholeBytes(source.layout))
    const before = this.#replica.live?.weights
    const weights = await emptyWeights(source.layout, this.#core.options.sharedMemory ?? false)
    const guard = finiteGuard(before, allowNonFinite)
    const pieces = await writeWhole(source, reservation, pass, (block, bytes, hash) => {
      const { name, dtype } = block.tensor
      if (before && hasNonFinite(dtype, bytes)) guard(name)
      writeBlock(arrayOf(weights, name), block, bytes)
      weights.hashes[block.index] = hash
    })
    return { next: weights, pieces, layout: await reservation.add(encodeLayout(source.layout)), delta: null }
  }
}
