import { LRUCache } from 'lru-cache'
import { JobQueue } from '../../job-queue.js'
import type { Files } from '../folder/files.js'
import { upgraded } from '../format-1/records.js'
import type { VersionRecord, VersionRef } from '../records/model-records.js'
import { idOf, jsonBytesOf, sha256 } from '../records/record.js'

export const SEGMENT_VERSIONS = 64
const CACHED_SEGMENTS = 3
const CHECK_DIGITS = 16
/** A file that has grown by appends lies in fragments whose map takes a further block, so a small one is written afresh. */
const REWRITE_BELOW_BYTES = 128 * 1024

export interface Segment {
  records: Map<string, VersionRecord>
  /** Complete lines that fail their check. An unfinished last line is what a crash leaves, and is not counted. */
  damagedLines: number
  /** Whether the file exists and has only whole, sound lines. If not, it is rewritten, never appended to. */
  clean: boolean
  /** Whether this process has made it durable. A killed one may have left it in the cache. */
  synced: boolean
}

export const segmentOf = (seq: number): number => Math.floor((seq - 1) / SEGMENT_VERSIONS)

function lineOf(record: VersionRecord): string {
  const json = JSON.stringify(record)
  return `${sha256(json).slice(0, CHECK_DIGITS)} ${json}\n`
}

/** What a record takes in the log. */
export const lineBytes = (record: VersionRecord): number => CHECK_DIGITS + 2 + jsonBytesOf(record)

/** Every version record that was ever on this node's branch, filed by `seq` so that opening reads only what it needs. */
export class VersionLog {
  readonly #files: Files
  readonly #folder: string
  readonly #cache = new LRUCache<number, Segment>({ max: CACHED_SEGMENTS })
  readonly #queue = new JobQueue()

  constructor(files: Files, modelFolder: string) {
    this.#files = files
    this.#folder = `${modelFolder}/log`
  }

  /** The segments' numbers, ascending, and their sizes. */
  segments(): { number: number; size: number }[] {
    return this.#files
      .in(this.#folder)
      .map((path) => ({ number: Number(path.slice(this.#folder.length + 1)), size: this.#files.sizeOf(path) ?? 0 }))
      .filter(({ number }) => Number.isInteger(number))
      .sort((a, b) => a.number - b.number)
  }

  get bytes(): number {
    return this.segments().reduce((sum, { size }) => sum + size, 0)
  }

  async segment(number: number): Promise<Segment> {
    return this.#cache.get(number) ?? this.#queue.run(() => this.#load(number))
  }

  async get({ seq, id }: VersionRef): Promise<VersionRecord | undefined> {
    return (await this.segment(segmentOf(seq))).records.get(id)
  }

  async at(seq: number): Promise<VersionRecord[]> {
    return [...(await this.segment(segmentOf(seq))).records.values()].filter((record) => record.seq === seq)
  }

  /** Durable. Records that are there already are passed over. */
  add(records: readonly VersionRecord[]): Promise<void> {
    return this.#queue.run(async () => {
      for (const number of new Set(records.map(({ seq }) => segmentOf(seq)))) {
        const segment = await this.#load(number)
        const fresh = records.filter((record) => segmentOf(record.seq) === number && !segment.records.has(idOf(record)))
        if (fresh.length === 0 && segment.clean && segment.synced) continue
        const fills = fresh.some(({ seq }) => seq % SEGMENT_VERSIONS === 0)
        const isSmall = (this.#files.sizeOf(this.#path(number)) ?? 0) < REWRITE_BELOW_BYTES
        if (!segment.clean || (fills && isSmall))
          await this.#rewrite(number, segment, [...segment.records.values(), ...fresh])
        else await this.#append(number, segment, fresh)
      }
    })
  }

  /** Drops the other records of a segment. */
  keepOnly(number: number, isKept: (record: VersionRecord) => boolean): Promise<void> {
    return this.#queue.run(async () => {
      const segment = await this.#load(number)
      const kept = [...segment.records.values()].filter(isKept)
      if (kept.length < segment.records.size) await this.#rewrite(number, segment, kept)
    })
  }

  remove(number: number): Promise<void> {
    return this.#queue.run(() => {
      this.#cache.delete(number)
      return this.#files.remove(this.#path(number))
    })
  }

  async #append(number: number, segment: Segment, records: VersionRecord[]): Promise<void> {
    segment.clean = false
    await this.#files.append(this.#path(number), Buffer.from(records.map(lineOf).join('')))
    if (!segment.synced) await this.#files.volume.syncFolder(this.#folder)
    for (const record of records) segment.records.set(idOf(record), record)
    Object.assign(segment, { clean: true, synced: true })
  }

  async #rewrite(number: number, segment: Segment, records: VersionRecord[]): Promise<void> {
    segment.clean = false
    await this.#files.replace(this.#path(number), Buffer.from(records.map(lineOf).join('')))
    segment.records = new Map(records.map((record) => [idOf(record), record]))
    Object.assign(segment, { clean: true, synced: true, damagedLines: 0 })
  }

  #path(number: number): string {
    return `${this.#folder}/${String(number).padStart(8, '0')}`
  }

  async #load(number: number): Promise<Segment> {
    const segment = this.#cache.get(number) ?? (await this.#read(number))
    this.#cache.set(number, segment)
    return segment
  }

  async #read(number: number): Promise<Segment> {
    const bytes = await this.#files.volume.read(this.#path(number))
    const lines = Buffer.from(bytes ?? [])
      .toString()
      .split('\n')
    const isFinished = lines.pop() === ''
    const segment: Segment = { records: new Map(), damagedLines: 0, clean: false, synced: false }
    for (const line of lines) {
      const json = line.slice(CHECK_DIGITS + 1)
      if (line.startsWith(`${sha256(json).slice(0, CHECK_DIGITS)} `)) {
        const record: VersionRecord = upgraded(JSON.parse(json))
        segment.records.set(idOf(record), record)
      } else segment.damagedLines++
    }
    segment.clean = bytes !== undefined && isFinished && segment.damagedLines === 0
    return segment
  }
}
