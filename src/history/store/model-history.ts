import { invariant, quote, WeightSyncError } from '../../errors.js'
import { JobQueue } from '../../job-queue.js'
import { type Files, footprint, sealedRecordBytes, unlessDiskFull } from '../folder/files.js'
import { modelFolder } from '../folder/paths.js'
import { listedBytes } from '../records/base.js'
import {
  type PieceRef,
  payloadOf,
  refOf,
  type SnapshotRecord,
  type VersionRecord,
  type VersionRef,
} from '../records/model-records.js'
import { decodePieceList } from '../records/piece-list.js'
import { idOf } from '../records/record.js'
import { payloadsOf, type Route, routesBack, type Waypoint, type WholeRoute } from '../records/route.js'
import { Branch } from './branch.js'
import { ContributionBox } from './contribution-box.js'
import type { PieceStore } from './piece-store.js'
import { lineBytes, SEGMENT_VERSIONS, segmentOf, VersionLog } from './version-log.js'

const ID_DIGITS = 16
/** The share of the budget that a joiner spends on the records of versions that it does not fetch. */
const PAST_SHARE = 1 / 8

/** The file `head` of a model's folder. Replacing it is what commits a version. */
interface HeadFile {
  model: string
  head: VersionRecord | null
  floor: number
  /** The versions whose own pieces are retained, by `seq` and the start of the id. */
  payloads: [number, string][]
  pins: [string, VersionRef][]
  served?: Served
}

/** What a node serves in place of the head. */
export interface Served {
  version: VersionRef
  channel: string | null
  isHeld: boolean
}

/** A version that was retained, but whose record could not be read when the folder was opened. */
interface Lost {
  seq: number
  start: string
  retain(version: VersionRecord): void
}

export interface Retained {
  readonly version: VersionRecord
  /** Present while the version's own pieces are retained. Calling it lets go of them. */
  payload?: () => void
  /** What makes those from the version's base, if this node has it. It stays as long as they do, and is never missed. */
  difference?: { pieces: PieceRef[]; release: () => void }
  snapshot?: { record: SnapshotRecord; release: () => void }
}

export interface RouteFilter {
  /** Lacks no piece of the weights. A companion file may be missing. */
  intact?: boolean
  usesSnapshot?: (snapshot: SnapshotRecord) => boolean
}

/** A new head, and what goes into the store with it. */
export interface Commit {
  /** Without a gap, oldest first, up to the new head. */
  records: readonly VersionRecord[]
  /** The way to it whose pieces are stored. It may begin below `records`. */
  route: Route
}

/** What the store holds of one model: its head, the records behind it, and which versions can still be rebuilt. */
export class ModelHistory {
  readonly model: string
  readonly log: VersionLog
  readonly contributions: ContributionBox
  readonly retained = new Map<string, Retained>()
  /** The few of them that have a snapshot, by the version's id. */
  readonly snapshots = new Map<string, SnapshotRecord>()
  /** What could not be read when the folder was opened. */
  readonly damage: string[] = []
  head: VersionRecord | undefined
  /** How often the head has moved without the records in between, so that nobody here knows what it builds on. */
  leaps = 0
  pins: ReadonlyMap<string, VersionRef> = new Map()
  served: Served | undefined
  /** From this `seq` up, the log holds every ancestor of the head. */
  #floor = 1
  #lost: Lost[] = []
  readonly #files: Files
  readonly #pieces: PieceStore
  readonly #folder: string
  readonly #inUse = new Map<string, number>()
  readonly #stillListed = { snapshots: new Set<string>(), payloads: 0 }
  readonly #queue = new JobQueue()
  /** Claims on the pieces of commits that failed, but that the file `head` may name until it is next replaced. */
  readonly #inDoubt: (() => void)[] = []

  constructor(model: string, files: Files, pieces: PieceStore) {
    this.model = model
    this.#files = files
    this.#pieces = pieces
    this.#folder = modelFolder(model)
    this.log = new VersionLog(files, this.#folder)
    this.contributions = new ContributionBox(files, pieces, this.#folder)
  }

  static async load(path: string, files: Files, pieces: PieceStore): Promise<ModelHistory> {
    const stored = (await files.readSealed<HeadFile>(path)) as HeadFile
    const history = new ModelHistory(stored.model, files, pieces)
    await history.#restore(stored)
    for (const { version } of history.retained.values())
      history.#retainDifference(version, await history.#differenceOf(version))
    if (files.readOnly) return history
    // A process that was killed may have left the head in place but not synced, and it is about to be acked.
    await files.volume.syncFolder(history.#folder)
    // The file `head` holds a second copy of its record, but only until the head moves on.
    const { head, log } = history
    if (head && !(await log.get(refOf(head)))) await log.add([head]).catch(unlessDiskFull)
    return history
  }

  /** The head's ancestry as it is now. */
  get branch(): Branch {
    return new Branch(this, this.head, this.#floor)
  }

  async record(version: VersionRef): Promise<VersionRecord | undefined> {
    return this.retained.get(version.id)?.version ?? this.log.get(version)
  }

  /** With those that the lists among them name. */
  expand(pieces: readonly PieceRef[]): readonly PieceRef[] {
    return this.#pieces.expand(pieces)
  }

  /** The shortest retained route from a whole copy. */
  route(id: string, filter: RouteFilter = {}): WholeRoute | undefined {
    return this.routeFrom(undefined, id, filter) as WholeRoute | undefined
  }

  /** The same, or the deltas from the version `atHand` if they are fewer. */
  routeFrom(atHand: string | undefined, id: string, filter: RouteFilter = {}): Route | undefined {
    const [shortest] = routesBack(this.#waypoints(id, filter), atHand)
    return shortest
  }

  /** Where `route` would begin, if the version can be rebuilt. It builds nothing on its way. */
  baseOf(id: string): VersionRecord | undefined {
    let at = this.retained.get(id)
    while (at?.payload && at.version.delta && !at.snapshot) at = this.retained.get(at.version.parent ?? '')
    return at?.snapshot || at?.payload ? at.version : undefined
  }

  *#waypoints(id: string, { intact, usesSnapshot }: RouteFilter): Generator<Waypoint> {
    for (let at = this.retained.get(id); at; at = this.retained.get(at.version.parent ?? '')) {
      const { version, payload, snapshot } = at
      const isUsable = (pieces: PieceRef[]): boolean => !intact || this.#pieces.hasAll([version.layout, ...pieces])
      const hasSnapshot = snapshot && isUsable(snapshot.record.pieces) && (usesSnapshot?.(snapshot.record) ?? true)
      yield {
        version,
        snapshots: hasSnapshot ? [snapshot.record] : [],
        hasPayload: !!payload && isUsable(version.pieces),
      }
    }
  }

  /** Keeps a version, and what it needs, from being reclaimed until the returned function is called. */
  protect(id: string): () => void {
    this.#inUse.set(id, (this.#inUse.get(id) ?? 0) + 1)
    let released = false
    return () => {
      if (released) return
      released = true
      const left = (this.#inUse.get(id) ?? 0) - 1
      if (left > 0) this.#inUse.set(id, left)
      else this.#inUse.delete(id)
    }
  }

  /** The versions that must stay recoverable. */
  protectedIds(): Set<string> {
    const bases = this.contributions.all().filter(({ queuedAt }) => queuedAt !== null)
    return new Set([
      ...(this.head ? [idOf(this.head)] : []),
      ...[...this.pins.values(), ...bases.map(({ record }) => record.base)].map(({ id }) => id),
      ...this.#inUse.keys(),
    ])
  }

  /** The same commit, without the oldest of the records that only tell of the past, if they would crowd the store. */
  withinShare(commit: Commit, budget: number): Commit {
    const { records, route } = commit
    let first = Math.max(0, (route.base ?? route.deltas[0]).seq - records[0].seq)
    for (let left = budget * PAST_SHARE; first > 0; first--) {
      left -= lineBytes(records[first - 1])
      if (left < 0) break
    }
    return { ...commit, records: records.slice(first) }
  }

  /** The most that a commit adds to the store, beside its pieces. */
  bytesToCommit(commit: Commit): number {
    const [records, { snapshot }] = [this.#toLog(commit), commit.route]
    const headFile = sealedRecordBytes(records[records.length - 1]) - (this.head ? sealedRecordBytes(this.head) : 0)
    return this.bytesOfRecords(records) + Math.max(0, headFile) + (snapshot ? this.bytesOfSnapshot(snapshot) : 0)
  }

  bytesOfRecords(records: readonly VersionRecord[]): number {
    return records.reduce((sum, record) => sum + lineBytes(record), 0)
  }

  bytesOfSnapshot(snapshot: SnapshotRecord): number {
    return footprint(this.#files.volume, sealedRecordBytes(snapshot))
  }

  /** Moves the head, durably. The caller has stored, and still claims, the pieces of the route. */
  commit(commit: Commit): Promise<void> {
    const { records, route } = commit
    const payloads = payloadsOf(route)
    return this.#queue.run(async () => {
      const [first] = records
      const head = records[records.length - 1]
      invariant(
        records.every(({ parent }, index) => index === 0 || parent === idOf(records[index - 1])),
        'the records of a commit follow one another',
      )
      invariant(route.base || this.baseOf(payloads[0].parent ?? ''), 'a new head can be rebuilt from the store')
      const joined = first.seq - 1 >= this.#floor && (await this.branch.at(first.seq - 1))
      const isJoined = joined && idOf(joined) === first.parent
      const floor = isJoined ? this.#floor : first.seq
      await this.#storeRecords(commit)
      const difference = payloads[0] && (await this.#differenceOf(payloads[0]))
      await this.#save({ head, floor }, payloads).catch(async (error: unknown) => {
        await this.#takeBack(head, payloads)
        throw error
      })
      for (const version of payloads) this.#retainPayload(version)
      if (difference) this.#retainDifference(payloads[0], difference)
      this.head = head
      this.#floor = floor
      if (!isJoined) this.leaps++
    })
  }

  /** As `commit`, but the head stays where it is. */
  retain(commit: Commit): Promise<void> {
    return this.#queue.run(async () => {
      await this.#storeRecords(commit)
      // The file may name them even if saving fails.
      for (const version of payloadsOf(commit.route)) this.#retainPayload(version)
      await this.#save({})
    })
  }

  /** Leaves the model with no head, and with no contributions. Its versions stay retained until they are forgotten. */
  retire(): Promise<void> {
    return this.#queue.run(async () => {
      await this.contributions.clear()
      const floor = Math.max(this.#floor, (this.head?.seq ?? 0) + 1)
      await this.#save({ head: null, floor })
      this.head = undefined
      this.#floor = floor
    })
  }

  /** Removes the model's folder, if nothing in it is needed. */
  erase(): Promise<void> {
    return this.#queue.run(async () => {
      const isNeeded = this.head || this.retained.size + this.pins.size + this.contributions.all().length > 0
      if (isNeeded || this.#files.under(this.#folder).length === 0) return
      // A contribution that was under way at the deletion may have left unsent changes since.
      if (this.contributions.carried.unsent) await this.contributions.clear()
      for (const { number } of this.log.segments()) await this.log.remove(number)
      await this.#files.removeFolder(this.#folder)
    })
  }

  setServed(served: Served | undefined): Promise<void> {
    return this.#queue.run(async () => {
      await this.#save({ served })
      this.served = served
    })
  }

  /** Adds or replaces a version's snapshot, unless the version has left the log meanwhile. The caller claims the pieces. */
  addSnapshot(snapshot: SnapshotRecord): Promise<void> {
    return this.#queue.run(async () => {
      await this.#pieces.sync()
      const version = await this.record(snapshot.version)
      if (version) await this.#storeSnapshot(version, snapshot)
    })
  }

  /** Puts another signature on a snapshot, if the version still has one of the same pieces. */
  replaceSnapshot(snapshot: SnapshotRecord): Promise<boolean> {
    return this.#queue.run(async () => {
      const hashesOf = (record?: SnapshotRecord): string => String(record?.pieces.map(({ hash }) => hash))
      if (hashesOf(this.snapshots.get(snapshot.version.id)) !== hashesOf(snapshot)) return false
      const version = this.retained.get(snapshot.version.id)?.version as VersionRecord
      await this.#storeSnapshot(version, snapshot).finally(this.#pieces.claim(payloadOf(version, snapshot.pieces)))
      return true
    })
  }

  /** The newest lost record whose whole id is known, from a child or a pin. */
  async lostRecord(): Promise<VersionRef | undefined> {
    for (const { seq, start } of this.#lost.toSorted((a, b) => b.seq - a.seq)) {
      const parents = (await this.log.at(seq + 1)).map(({ parent }) => parent)
      const id = [...parents, ...[...this.pins.values()].map((pin) => pin.id)].find((one) => one?.startsWith(start))
      if (id) return { seq, id }
    }
    return undefined
  }

  /** Takes back a checked copy of a lost record, and retains what was retained of it. */
  recover(version: VersionRecord): Promise<void> {
    return this.#queue.run(async () => {
      await this.log.add([version])
      const found = this.#lost.filter(({ start }) => idOf(version).startsWith(start))
      this.#lost = this.#lost.filter((lost) => !found.includes(lost))
      for (const { retain } of found) retain(version)
      await this.#save({})
    })
  }

  setPin(name: string, version: VersionRef | undefined): Promise<void> {
    return this.#queue.run(async () => {
      const pins = new Map(this.pins)
      if (version) pins.set(name, version)
      else if (!pins.delete(name)) {
        throw new WeightSyncError(
          'not_found',
          `Model ${quote(this.model)} has no pin named ${quote(name)}. \`status\` lists them.`,
        )
      }
      await this.#save({ pins: [...pins] })
      this.pins = pins
    })
  }

  /** Lets go of the pieces in this tick, and resolves once no stored file counts on them. */
  forget(payloads: readonly string[], snapshots: readonly string[]): Promise<void> {
    const lostPayloads = new Set(payloads)
    for (const [id, retained] of this.retained) {
      if (lostPayloads.has(id)) {
        retained.payload?.()
        retained.difference?.release()
        retained.payload = retained.difference = undefined
      }
      if (snapshots.includes(id)) {
        retained.snapshot?.release()
        retained.snapshot = undefined
        this.snapshots.delete(id)
      }
      if (!retained.payload && !retained.snapshot) this.retained.delete(id)
    }
    for (const id of snapshots) this.#stillListed.snapshots.add(id)
    if (payloads.length > 0) this.#stillListed.payloads++
    return this.#queue.run(async () => {
      const listed = this.#stillListed
      const [ids, count] = [[...listed.snapshots], listed.payloads]
      const gone = ids.filter((id) => !this.retained.get(id)?.snapshot)
      for (const id of gone) await this.#files.remove(`${this.#folder}/snapshots/${id}`)
      if (gone.length > 0) await this.#files.volume.syncFolder(`${this.#folder}/snapshots`)
      for (const id of ids) listed.snapshots.delete(id)
      if (count > 0) await this.#save({})
      listed.payloads -= count
    })
  }

  /** Whether a `forget` has failed, so that files may list pieces which nothing claims. The next one finishes it. */
  get listsForgotten(): boolean {
    return this.#stillListed.snapshots.size + this.#stillListed.payloads > 0
  }

  /** Drops the oldest records, but none of a retained version, until the log is within `bytes`. */
  pruneLog(bytes: number): Promise<void> {
    return this.#queue.run(async () => {
      const segments = this.log.segments()
      const kept = new Set([...this.retained.values()].map(({ version }) => segmentOf(version.seq)))
      let excess = segments.reduce((sum, { size }) => sum + size, 0) - bytes
      for (const { number, size } of segments) {
        if (excess <= 0 || number >= segmentOf(this.head?.seq ?? 1)) break
        if (kept.has(number)) continue
        const floor = Math.max(this.#floor, (number + 1) * SEGMENT_VERSIONS + 1)
        await this.#save({ floor })
        this.#floor = floor
        await this.log.remove(number)
        excess -= size
      }
    })
  }

  /** About what `squeezeLog` would free, if only the versions that must stay were retained. */
  spareLogBytes(): number {
    const routes = [...this.protectedIds()].flatMap((id) => this.route(id) ?? [])
    const needed = new Set(routes.flatMap(({ base, deltas }) => [base, ...deltas]))
    return Math.max(
      0,
      [...needed].reduce((left, record) => left - lineBytes(record), this.log.bytes),
    )
  }

  /** Drops every record of a version that is not retained, on the branch or off it. */
  squeezeLog(): Promise<void> {
    return this.#queue.run(async () => {
      const lowest = this.head ? this.baseOf(idOf(this.head))?.seq : this.#floor
      if (lowest === undefined) return
      if (lowest > this.#floor) await this.#save({ floor: lowest })
      this.#floor = Math.max(this.#floor, lowest)
      for (const { number } of this.log.segments())
        await this.log.keepOnly(number, (record) => this.retained.has(idOf(record)))
    })
  }

  async idle(): Promise<void> {
    await this.#queue.idle()
  }

  /** A commit can fail after its rename. Its pieces must then stay until the old head is back. */
  async #takeBack(head: VersionRecord, payloads: readonly VersionRecord[]): Promise<void> {
    const stored = await this.#files.readSealed<HeadFile>(`${this.#folder}/head`).catch(() => ({ head }))
    if (!stored?.head || idOf(stored.head) !== idOf(head)) return
    this.#inDoubt.push(this.#pieces.claim(payloads.flatMap((version) => payloadOf(version))))
    await this.#save({}).catch(() => {})
  }

  async #save(changes: Partial<HeadFile>, added: readonly VersionRecord[] = []): Promise<void> {
    if (!this.#files.volume.durable) return
    const kept = [...this.retained.values()].filter(({ payload }) => payload).map(({ version }) => version)
    const payloads = new Map([...kept, ...added].map((version) => [idOf(version).slice(0, ID_DIGITS), version.seq]))
    const file: HeadFile = {
      model: this.model,
      head: this.head ?? null,
      floor: this.#floor,
      payloads: [...payloads].map(([id, seq]): [number, string] => [seq, id]).sort(([a], [b]) => a - b),
      pins: [...this.pins],
      served: this.served,
      ...changes,
    }
    await this.#files.writeSealed(`${this.#folder}/head`, file)
    for (const release of this.#inDoubt.splice(0)) release()
  }

  async #restore(stored: HeadFile): Promise<void> {
    this.head = stored.head ?? undefined
    this.#floor = stored.floor
    this.pins = new Map(stored.pins)
    this.served = stored.served
    const find = async (seq: number, start: string, retain: Lost['retain']): Promise<void> => {
      const found = [this.head, ...(await this.log.at(seq))].find((record) => record && idOf(record).startsWith(start))
      if (found) return retain(found)
      this.#lost.push({ seq, start, retain })
      this.damage.push(
        `The record of version ${seq} (${start.slice(0, 12)}) of ${quote(this.model)} is damaged or missing.`,
      )
    }
    const noteDamage = (error: unknown): void => void this.damage.push((error as Error).message)
    for (const [seq, start] of stored.payloads) await find(seq, start, (version) => this.#retainPayload(version))
    for (const path of this.#files.in(`${this.#folder}/snapshots`)) {
      const snapshot = await this.#files.readSealed<SnapshotRecord>(path).catch(noteDamage)
      if (snapshot)
        await find(snapshot.version.seq, snapshot.version.id, (version) => this.#retainSnapshot(version, snapshot))
    }
    await this.contributions.load(noteDamage)
  }

  /** The log may have given up the records with which the route begins, for room. */
  #toLog({ records, route: { base, deltas } }: Commit): VersionRecord[] {
    const isLacking = (version: VersionRecord): boolean =>
      version.seq < records[0].seq && !this.retained.has(idOf(version))
    return [...[base ?? [], deltas].flat().filter(isLacking), ...records]
  }

  async #storeRecords(commit: Commit): Promise<void> {
    const { base, snapshot } = commit.route
    await Promise.all([this.#pieces.sync(), this.log.add(this.#toLog(commit))])
    if (base && snapshot) await this.#storeSnapshot(base, snapshot)
  }

  async #storeSnapshot(version: VersionRecord, snapshot: SnapshotRecord): Promise<void> {
    await this.#files.writeSealed(`${this.#folder}/snapshots/${snapshot.version.id}`, snapshot)
    this.#retainSnapshot(version, snapshot)
  }

  #entry(version: VersionRecord): Retained {
    const retained = this.retained.get(idOf(version)) ?? { version }
    this.retained.set(idOf(version), retained)
    return retained
  }

  #retainPayload(version: VersionRecord): void {
    this.#entry(version).payload ??= this.#pieces.claim(payloadOf(version))
  }

  /** Nothing, unless the version has a base and the list of its difference is here and sound. */
  async #differenceOf(version: VersionRecord): Promise<PieceRef[] | undefined> {
    const { base } = version
    if (!base || !this.#pieces.has(base.list.hash)) return undefined
    return this.#pieces
      .get(base.list.hash)
      .then((list) => list && [base.list, ...decodePieceList(list, listedBytes(base))])
      .catch(() => undefined)
  }

  #retainDifference(version: VersionRecord, pieces: PieceRef[] | undefined): void {
    const retained = this.#entry(version)
    if (pieces && retained.payload) retained.difference ??= { pieces, release: this.#pieces.claim(pieces) }
  }

  #retainSnapshot(version: VersionRecord, record: SnapshotRecord): void {
    const retained = this.#entry(version)
    retained.snapshot?.release()
    retained.snapshot = { record, release: this.#pieces.claim(payloadOf(version, record.pieces)) }
    this.snapshots.set(idOf(version), record)
  }
}
