import { createHash } from 'node:crypto'
import { hasCode, quote, toWeightSyncError, WeightSyncError } from '../../errors.js'
import { eachBlock } from '../../weights/pacing.js'
import type { Coding } from '../../weights/patch/jobs.js'
import { type BlockSource, blocksOf, scanOf, type VersionSource } from '../../weights/tensors/source.js'
import { type BasedContribution, mergeSource } from '../content/merge-source.js'
import { type PieceReader, readAll } from '../content/payload.js'
import { streamRoute } from '../content/replay.js'
import { roundsToNearest } from '../format-1/records.js'
import type { Authority } from '../records/authority.js'
import {
  contributionSchema,
  describe,
  nameOf,
  payloadOf,
  refOf,
  snapshotSchema,
  type VersionRecord,
  versionSchema,
} from '../records/model-records.js'
import { checkForm, idOf } from '../records/record.js'
import type { ModelHistory } from '../store/model-history.js'
import { SEGMENT_VERSIONS } from '../store/version-log.js'
import type { Rebuilt, Workspace } from './workspace.js'

/** Checks one model's versions, oldest first, and collects what is wrong. */
export class VersionChecker {
  readonly counts = { records: 0, rebuilt: 0, snapshots: 0, merges: 0 }
  readonly problems: { seq: number | null; message: string }[] = []
  readonly #history: ModelHistory
  readonly #authority: Authority
  readonly #read: PieceReader
  readonly #coding: Coding
  readonly #workspace: Workspace
  /** The last version rebuilt, from which its child is one delta away. */
  #current: { id: string; weights: Rebuilt } | undefined

  constructor(history: ModelHistory, authority: Authority, read: PieceReader, workspace: Workspace) {
    this.#history = history
    this.#authority = authority
    this.#read = read
    this.#coding = workspace.coding
    this.#workspace = workspace
  }

  async checkRecords(first: number, last: VersionRecord): Promise<void> {
    const { branch, log, model } = this.#history
    let lowest = last
    for await (const version of branch.walk(last)) {
      if (version.seq < first) break
      lowest = version
      await this.#attempt(version, () => this.#checkRecord(version))
    }
    if (lowest.seq > Math.max(first, branch.floor)) {
      const message = `The record of version ${lowest.seq - 1} (${lowest.parent?.slice(0, 12)}) of ${quote(model)} is damaged or missing.`
      this.problems.push({ seq: lowest.seq - 1, message })
    }
    if (!(await log.get(refOf(last))))
      this.problems.push({ seq: last.seq, message: `The log lacks a sound record of ${nameOf(last)}.` })
    for (const { number } of log.segments()) {
      const [low, high] = [number * SEGMENT_VERSIONS + 1, (number + 1) * SEGMENT_VERSIONS]
      if (high < first || low > last.seq || (await log.segment(number)).damagedLines === 0) continue
      this.problems.push({
        seq: null,
        message: `The log of versions ${low} to ${high} of ${quote(model)} has a damaged line.`,
      })
    }
    if (last === branch.head && this.#authority.isPastCutoff(last)) {
      this.problems.push({
        seq: last.seq,
        message: `The head, ${nameOf(last)}, was signed by ${last.author}, which is no longer a writer.`,
      })
    }
  }

  async checkWeights(version: VersionRecord): Promise<void> {
    const { payload, snapshot } = this.#history.retained.get(idOf(version)) ?? {}
    await this.#attempt(version, async () => {
      if (!(await this.#history.branch.includes(refOf(version)))) await this.#checkRecord(version)
      await readAll(payloadOf(version, []), this.#read)
      if (payload && version.delta) await this.#checkDelta(version)
      else if (payload) {
        this.#forget()
        this.#reached(version, await this.#workspace.rebuild({ base: version, deltas: [] }, this.#read))
      }
    })
    if (!snapshot) return
    await this.#attempt(version, async () => {
      await this.#authority.authenticate(checkForm(snapshotSchema, snapshot.record, 'Its snapshot'))
      const route = { base: version, snapshot: snapshot.record, deltas: [] }
      if (this.#current?.id === idOf(version)) {
        const copy = await streamRoute(route, this.#read)
        const digest = await this.#sha256Of(copy)
        await copy.finish()
        // The checksum would not stand up to a forger, so a snapshot is compared with what the deltas give.
        if (digest !== (await this.#sha256(this.#current.weights)))
          throw new WeightSyncError('bad_hash', 'Its snapshot differs from what its deltas give.')
      } else {
        this.#forget()
        this.#reached(version, await this.#workspace.rebuild(route, this.#read))
      }
      this.counts.snapshots++
    })
  }

  /** Reads the kept contributions and states, which a merge that cannot be repeated, or none yet, has left unread. */
  async checkContributions(first: number, last: number): Promise<void> {
    for (const { record } of this.#history.contributions.all()) {
      if (record.base.seq < first || record.base.seq > last) continue
      try {
        await readAll(record.pieces, this.#read)
      } catch (error) {
        if (hasCode(error, 'gone')) continue
        const message = `In a contribution to ${describe(record.model, record.base)}: ${toWeightSyncError(error).message}`
        this.problems.push({ seq: record.base.seq, message })
      }
    }
    try {
      if (last === Infinity) await readAll(this.#history.contributions.carried.needed(), this.#read)
    } catch (error) {
      const message = `In what ${quote(this.#history.model)} carries between rounds: ${toWeightSyncError(error).message}`
      if (!hasCode(error, 'gone')) this.problems.push({ seq: null, message })
    }
  }

  /** The weights of a retained version, which are then the caller's. */
  async take(id: string): Promise<Rebuilt | undefined> {
    const weights = this.#current?.id === id ? this.#current.weights : undefined
    if (weights) this.#current = undefined
    this.#forget()
    const route = this.#history.route(id)
    return weights ?? (route && this.#workspace.rebuild(route, this.#read))
  }

  async #checkRecord(version: VersionRecord): Promise<void> {
    this.counts.records++
    await this.#authority.checkVersion(checkForm(versionSchema, version, 'Its record'))
  }

  async #checkDelta(version: VersionRecord): Promise<void> {
    // Read first, so that a fault is laid to the version that has it and not only to an ancestor.
    await readAll(version.pieces, this.#read)
    const parent = this.#history.retained.get(version.parent ?? '')?.version
    const weights =
      parent &&
      (await this.take(idOf(parent)).catch((error: Error) => {
        if (hasCode(toWeightSyncError(error), 'gone', 'disk_full')) throw error
        throw new WeightSyncError('damaged', `Its parent cannot be rebuilt. ${error.message}`)
      }))
    if (!weights) return
    const older: Rebuilt[] = []
    try {
      const merged = version.merge && (await this.#mergeAgain(version, version.merge, weights, older))
      await weights.advance(version, this.#read)
      if (merged && merged !== (await this.#sha256(weights)))
        throw new WeightSyncError('bad_hash', 'Merging its contributions gives other weights.')
      this.#reached(version, weights)
    } catch (error) {
      weights.release()
      throw error
    } finally {
      for (const base of older) base.release()
    }
  }

  /** The SHA-256 of the recomputed weights, if the contributions, their bases and the state before are retained. */
  async #mergeAgain(
    version: VersionRecord,
    merge: NonNullable<VersionRecord['merge']>,
    parent: Rebuilt,
    older: Rebuilt[],
  ): Promise<string | undefined> {
    const head = parent.source
    const bases = new Map<string, VersionSource | undefined>([[version.parent ?? '', head]])
    const contributions: BasedContribution[] = []
    for (const { id, learner, samples, staleness } of merge.contributors) {
      const record = this.#history.contributions.get(id)?.record
      if (!record) continue
      await this.#authority.authenticate(checkForm(contributionSchema, record, 'A contribution'))
      await readAll(record.pieces, this.#read)
      if (record.author !== learner || record.samples !== samples) {
        throw new WeightSyncError(
          'bad_record',
          `It lists contribution ${id.slice(0, 12)} with another learner or sample count.`,
        )
      }
      if (staleness === 0) bases.set(record.base.id, head)
      if (!bases.has(record.base.id)) {
        const weights = await this.take(record.base.id)
        if (weights) older.push(weights)
        bases.set(record.base.id, weights?.source)
      }
      const base = bases.get(record.base.id)
      if (base) contributions.push({ record, base, staleness })
    }
    if (contributions.length < merge.contributors.length) return undefined
    const from = merge.from ? this.#history.contributions.carried.state(merge.from)?.pieces : []
    if (!from) return undefined
    const carrying = {
      ...merge,
      buffers: version.buffers,
      from,
      state: undefined,
      roundsToNearest: roundsToNearest(version),
    }
    const source = mergeSource(head, contributions, merge, this.#read, carrying)
    const merged = await this.#sha256Of(source)
    const { mergedElements, norm, state } = source.totals()
    if (state !== merge.state?.hash)
      throw new WeightSyncError('bad_record', 'Merging its contributions leaves another state than it records.')
    if (mergedElements !== merge.mergedElements || norm !== merge.norm) {
      throw new WeightSyncError('bad_record', 'Merging its contributions gives another norm or count than it records.')
    }
    this.counts.merges++
    return merged
  }

  #sha256({ source }: Rebuilt): Promise<string> {
    return this.#sha256Of(blocksOf(scanOf(source)))
  }

  async #sha256Of(source: BlockSource): Promise<string> {
    const hash = createHash('sha256')
    await eachBlock(source.layout, this.#coding, async (block) => hash.update(await source.readBlock(block)))
    return hash.digest('hex')
  }

  #forget(): void {
    this.#current?.weights.release()
    this.#current = undefined
  }

  #reached(version: VersionRecord, weights: Rebuilt): void {
    this.#current = { id: idOf(version), weights }
    this.counts.rebuilt++
  }

  async #attempt(version: VersionRecord, check: () => Promise<void>): Promise<void> {
    try {
      await check()
    } catch (error) {
      this.#coding.signal?.throwIfAborted()
      if (hasCode(error, 'gone')) return
      if (toWeightSyncError(error).code === 'disk_full') throw toWeightSyncError(error)
      this.problems.push({ seq: version.seq, message: `In ${nameOf(version)}: ${toWeightSyncError(error).message}` })
    }
  }
}
