import { hasCode, WeightSyncError } from '../../errors.js'
import { readForm } from '../../history/format-1/records.js'
import type { Authority } from '../../history/records/authority.js'
import {
  type PieceRef,
  parentOf,
  type SnapshotRecord,
  snapshotSchema,
  type VersionRecord,
  type VersionRef,
  versionSchema,
} from '../../history/records/model-records.js'
import { decodePieceList, isList } from '../../history/records/piece-list.js'
import { isPiece } from '../../history/store/piece-store.js'
import { eachAtOnce, type Objects, slotOf } from './objects.js'
import { pieceKey, recordKey, SHELF_KEY, Stock, versionKey } from './stock.js'

const SNAPSHOTS_GIVEN = 3

/** Which shelf. A model that is published again after its deletion gets a new one, so that the old can go whole. */
export interface Place {
  slot: string
  after: number
}

export const placeOf = ({ model, after }: VersionRecord): Place => ({ slot: slotOf(model), after })

/** One model's records and pieces in an archive. All that it gives has been checked. */
export class Shelf {
  readonly #objects: Objects
  readonly #authority: Authority
  readonly #slot: string
  readonly #folder: string
  readonly #onDamage: (error: WeightSyncError) => void

  /** `onDamage` is told of each record that is passed over for being damaged. */
  constructor(
    { objects, authority }: { objects: Objects; authority: Authority },
    { slot, after }: Place,
    onDamage: (error: WeightSyncError) => void,
  ) {
    this.#objects = objects
    this.#authority = authority
    this.#slot = slot
    this.#folder = `models/${slot}/${after}`
    this.#onDamage = onDamage
  }

  lack(version: VersionRef): WeightSyncError {
    return this.#objects.lack(`${this.#folder}/${versionKey(version)}`)
  }

  version(version: VersionRef): Promise<VersionRecord | undefined> {
    return this.#record(versionKey(version)) as Promise<VersionRecord | undefined>
  }

  /** `from` and its ancestors, newest first, as far as they are here. */
  async versions(from: VersionRef, count: number): Promise<VersionRecord[]> {
    const isNear = (seq: number): boolean => seq <= from.seq && seq > from.seq - count
    const keys = count === 1 ? [versionKey(from)] : await this.#keys('versions', isNear)
    const records = new Map<string, unknown>()
    await eachAtOnce(keys, async (key) => records.set(key, await this.#record(key)))
    const line: VersionRecord[] = []
    for (let next: VersionRef | undefined = from; next && records.get(versionKey(next)); ) {
      line.push(records.get(versionKey(next)) as VersionRecord)
      next = parentOf(line[line.length - 1])
    }
    return line
  }

  /** The newest few that a writer vouches for. */
  async snapshots(upTo: number): Promise<SnapshotRecord[]> {
    const found: SnapshotRecord[] = []
    for (const key of await this.#keys('snapshots', (seq) => seq <= upTo)) {
      const snapshot = (await this.#record(key)) as SnapshotRecord | undefined
      if (snapshot && this.#authority.vouchesFor(snapshot) && found.push(snapshot) === SNAPSHOTS_GIVEN) break
    }
    return found
  }

  /** Throws `gone` or `damaged`. */
  readonly piece = async (piece: PieceRef): Promise<Uint8Array> => {
    const key = `${this.#folder}/${pieceKey(piece)}`
    const bytes = await this.#objects.get(key, piece.size)
    if (!bytes) throw this.#objects.lack(key)
    if (bytes.length === piece.size && isPiece(bytes, piece.hash)) return bytes
    throw this.#objects.damage(key, 'It does not match its hash.')
  }

  /** Lists all, and reads every record. */
  async takeStock(): Promise<Stock> {
    const stock = new Stock((snapshot) => this.#authority.vouchesFor(snapshot))
    for (const { key, ...facts } of await this.#objects.list(this.#folder))
      if (SHELF_KEY.test(key)) stock.objects.set(key, facts)
    const recordKeys = [...stock.objects.keys()].filter((key) => !key.startsWith('pieces/') && !key.includes('.'))
    await eachAtOnce(recordKeys, async (key) => {
      const record = await this.#record(key)
      if (!record) return
      stock.addRecord(record)
      const state = record.type === 'version' ? (record.merge?.state?.pieces ?? []) : []
      for (const list of [...record.pieces, ...state].filter((piece) => isList(piece) && stock.hasPiece(piece))) {
        const bytes = await this.piece(list).catch((error: unknown) => this.#passOver(error))
        if (bytes) stock.lists.set(list.hash, decodePieceList(bytes, list.lists))
        else stock.objects.delete(pieceKey(list))
      }
    })
    return stock
  }

  async putPiece(stock: Stock, piece: PieceRef, bytes: Uint8Array): Promise<void> {
    await this.#objects.put(`${this.#folder}/${pieceKey(piece)}`, bytes)
    stock.notePut(pieceKey(piece), piece.size)
  }

  async putRecord(stock: Stock, record: VersionRecord | SnapshotRecord): Promise<void> {
    await this.#objects.put(`${this.#folder}/${recordKey(record)}`, record)
    stock.notePut(recordKey(record), 0)
    stock.addRecord(record)
  }

  /** Records go last, so that after a break they still say which pieces are spare. */
  async remove(keys: readonly string[]): Promise<void> {
    for (const kind of ['pieces/', 'snapshots/', 'versions/'])
      await this.#objects.remove(keys.flatMap((key) => (key.startsWith(kind) ? `${this.#folder}/${key}` : [])))
  }

  /** Newest first. */
  async #keys(kind: 'versions' | 'snapshots', isWanted: (seq: number) => boolean): Promise<string[]> {
    const seqOf = (key: string): number => Number(SHELF_KEY.exec(key)?.[2])
    const keys = (await this.#objects.list(`${this.#folder}/${kind}`)).map(({ key }) => `${kind}/${key}`)
    return keys.filter((key) => !key.includes('.') && isWanted(seqOf(key))).sort((a, b) => seqOf(b) - seqOf(a))
  }

  #record(key: string): Promise<VersionRecord | SnapshotRecord | undefined> {
    const check = async (json: unknown): Promise<VersionRecord | SnapshotRecord> => {
      const record = key.startsWith('versions/')
        ? readForm(versionSchema, json, 'It')
        : readForm(snapshotSchema, json, 'It')
      await (record.type === 'version' ? this.#authority.checkVersion(record) : this.#authority.authenticate(record))
      if (recordKey(record) === key && slotOf(record.model) === this.#slot) return record
      throw new WeightSyncError('bad_record', 'It holds another record.')
    }
    return this.#objects.record(`${this.#folder}/${key}`, check).catch((error: unknown) => this.#passOver(error))
  }

  #passOver(error: unknown): undefined {
    if (!hasCode(error, 'damaged', 'gone')) throw error
    this.#onDamage(error)
  }
}
