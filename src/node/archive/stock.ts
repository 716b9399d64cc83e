// What an archive holds of one model, and what of that may go. No I/O.
import {
  beats,
  type PieceRef,
  payloadOf,
  refOf,
  type SnapshotRecord,
  type VersionRecord,
  type VersionRef,
} from '../../history/records/model-records.js'
import { isList } from '../../history/records/piece-list.js'
import { idOf } from '../../history/records/record.js'
import { payloadsOf, routesBack, type Waypoint, type WholeRoute } from '../../history/records/route.js'

/** What nothing leads to may be another writer's copy that is under way, until the newest object is so much younger. */
const UNDER_WAY_MS = 86_400_000
/** A head keeps the way from the whole copy before its own too, for followers that are on that way. */
const ROUTES_TO_HEAD = 2

/** The keys that are ours. One with an ending is a write that a folder's writer did not finish. */
export const SHELF_KEY = /^(?:pieces\/|(versions|snapshots)\/(\d{1,16})-)([0-9a-f]{64})(\.[0-9a-f]{12})?$/

export const pieceKey = ({ hash }: Pick<PieceRef, 'hash'>): string => `pieces/${hash}`
export const versionKey = ({ seq, id }: VersionRef): string => `versions/${seq}-${id}`
export const recordKey = (record: VersionRecord | SnapshotRecord): string =>
  record.type === 'version' ? versionKey(refOf(record)) : `snapshots/${record.version.seq}-${idOf(record)}`

export class Stock {
  /** By key. What has been put since the listing has no time. */
  readonly objects = new Map<string, { size: number; modified?: number }>()
  /** Those that have passed their checks, by id. */
  readonly versions = new Map<string, VersionRecord>()
  readonly snapshots = new Map<string, SnapshotRecord>()
  /** What each list of pieces names, by its hash. */
  readonly lists = new Map<string, readonly PieceRef[]>()
  #complete = new WeakSet<object>()
  readonly #isVouched: (snapshot: SnapshotRecord) => boolean

  constructor(isVouched: (snapshot: SnapshotRecord) => boolean) {
    this.#isVouched = isVouched
  }

  hasPiece(piece: PieceRef): boolean {
    return this.objects.get(pieceKey(piece))?.size === piece.size
  }

  hasRecord(record: VersionRecord | SnapshotRecord): boolean {
    return this.versions.has(idOf(record)) || this.snapshots.has(idOf(record))
  }

  addRecord(record: VersionRecord | SnapshotRecord): void {
    if (record.type === 'version') this.versions.set(idOf(record), record)
    else this.snapshots.set(idOf(record), record)
  }

  notePut(key: string, size: number): void {
    this.objects.set(key, { size })
  }

  forget(keys: readonly string[]): void {
    for (const key of keys) {
      const id = SHELF_KEY.exec(key)?.[3] ?? ''
      this.objects.delete(key)
      if (!key.includes('.')) for (const table of [this.versions, this.snapshots, this.lists]) table.delete(id)
    }
    this.#complete = new WeakSet()
  }

  /** With those that the lists among them name. */
  expand(pieces: readonly PieceRef[]): PieceRef[] {
    return pieces.flatMap((piece) => [piece, ...((isList(piece) && this.lists.get(piece.hash)) || [])])
  }

  /** The shortest way to a version that lacks no object. */
  route(id: string): WholeRoute | undefined {
    return this.#routes(id, 1)[0]
  }

  /**
   * The keys that none of these versions needs, pieces first. `heads` are best first. While the best cannot be rebuilt
   * nothing goes, since what is older may be all that is left.
   */
  spare(heads: readonly VersionRef[], promoted: readonly VersionRef[]): string[] {
    const toHead = this.#routes(heads[0].id, ROUTES_TO_HEAD)
    if (toHead.length === 0) return []
    const newest = [...this.objects.values()].reduce((most, { modified = 0 }) => Math.max(most, modified), 0)
    const isYoung = (key: string): boolean => newest - (this.objects.get(key)?.modified ?? newest) < UNDER_WAY_MS
    const ahead = [...this.versions.values()].filter((each) => beats(refOf(each), heads[0]) && isYoung(recordKey(each)))
    const others = [...heads, ...promoted, ...ahead.map(refOf)].flatMap(({ id }) => this.route(id) ?? [])
    // A promoted version that lacks something may yet get it back, and then needs the rest.
    const broken = promoted.filter(({ id }) => this.versions.has(id) && !this.route(id)).map(({ seq }) => seq)
    const kept = new Set<string>()
    const keep = (keys: string[]): void => {
      for (const key of keys) kept.add(key)
    }
    const routes = [...toHead, ...others]
    for (const { base } of routes) keep([recordKey(base), ...payloadOf(base, []).map(pieceKey)])
    const states = heads.flatMap(({ id }) => this.versions.get(id)?.merge?.state?.pieces ?? [])
    keep(this.expand(states).map(pieceKey))
    const whole = new Set([...routes.flatMap((route) => [route.snapshot ?? [], payloadsOf(route)].flat()), ...ahead])
    const named = new Set<string>()
    for (const record of [...this.versions.values(), ...this.snapshots.values()]) {
      const [seq, pieces, state = []] =
        record.type === 'version'
          ? [record.seq, payloadOf(record), record.merge?.state?.pieces]
          : [record.version.seq, record.pieces]
      const keys = [recordKey(record), ...this.expand(pieces).map(pieceKey)]
      if (whole.has(record) || seq <= Math.max(0, ...broken)) keep(keys)
      for (const key of [...keys, ...this.expand(state).map(pieceKey)]) named.add(key)
    }
    return [...this.objects.keys()].filter((key) => !kept.has(key) && (named.has(key) || !isYoung(key))).sort()
  }

  /** Each from another whole copy, shortest first. */
  #routes(id: string, most: number): WholeRoute[] {
    const found: WholeRoute[] = []
    for (const route of routesBack(this.#waypoints(id)) as Iterable<WholeRoute>)
      if (route.base !== found.at(-1)?.base && found.push(route) === most) break
    return found
  }

  *#waypoints(id: string): Generator<Waypoint> {
    for (let version = this.versions.get(id); version; version = this.versions.get(version.parent ?? '')) {
      const at = version
      const snapshots = [...this.snapshots.values()].filter(
        (each) => each.version.id === idOf(at) && this.#isVouched(each) && this.#hasAll(at, each),
      )
      yield { version, snapshots, hasPayload: this.#hasAll(version, version) }
    }
  }

  #hasAll(version: VersionRecord, record: VersionRecord | SnapshotRecord): boolean {
    if (this.#complete.has(record)) return true
    const isThere = (piece: PieceRef): boolean => this.hasPiece(piece) && (!isList(piece) || this.lists.has(piece.hash))
    const isComplete = this.expand(payloadOf(version, record.pieces)).every(isThere)
    if (isComplete) this.#complete.add(record)
    return isComplete
  }
}
