import { Serial } from '../../job-queue.js'
import type { Files } from '../folder/files.js'
import type { VersionRecord, VersionRef } from '../records/model-records.js'
import { idOf, sha256 } from '../records/record.js'

export const SEGMENT_VERSIONS = 64
const CACHED_SEGMENTS = 3
const CHECK_DIGITS = 16

export interface Segment {
  records: Map<string, VersionRecord>
  /** Complete lines that fail their check. An unfinished last line is what a crash leaves, and is not counted. */
  damagedLines: number
  /** Whether this process has made the file whole and durable. Until then it is rewritten, never appended to. */
  clean: boolean
}

export const segmentOf = (seq: number): number => Math.floor((seq - 1) / SEGMENT_VERSIONS)

function lineOf(record: VersionRecord): string {
  const json = JSON.stringify(record)
  return `${sha256(json).slice(0, CHECK_DIGITS)} ${json}\n`
}

/** Every version record that was ever on this node's branch, filed by `seq` so that opening reads only what it needs. */
export class VersionLog {
  readonly #files: Files
  readonly #folder: string
  readonly #cache = new Map<number, Segment>()
  readonly #serial = new Serial()

  constructor(files: Files, modelFolder: string) {
    this.#files = files
    this.#folder = `${modelFolder}/log`
  }

  /** The segments' numbers, ascending, and their sizes. */
  segments(): { number: number; size: number }[] {
    return this.#files
      .under(this.#folder)
      .map((path) => ({ number: Number(path.slice(this.#folder.length + 1)), size: this.#files.sizeOf(path) ?? 0 }))
      .filter(({ number }) => Number.isInteger(number))
      .sort((a, b) => a.number - b.number)
  }

  async segment(number: number): Promise<Segment> {
    return this.#cache.get(number) ?? this.#serial.run(() => this.#load(number))
  }

  async get({ seq, id }: VersionRef): Promise<VersionRecord | undefined> {
    return (await this.segment(segmentOf(seq))).records.get(id)
  }

  async at(seq: number): Promise<VersionRecord[]> {
    return [...(await this.segment(segmentOf(seq))).records.values()].filter((record) => record.seq === seq)
  }

  /** Durable. Records that are there already are passed over. */
  add(records: readonly VersionRecord[]): Promise<void> {
    return this.#serial.run(async () => {
      for (const number of new Set(records.map(({ seq }) => segmentOf(seq)))) {
        const segment = await this.#load(number)
        const fresh = records.filter((record) => segmentOf(record.seq) === number && !segment.records.has(idOf(record)))
        if (fresh.length === 0 && segment.clean) continue
        // A full segment is written afresh: grown by appends, it lies in fragments whose map takes a further block.
        const canAppend = segment.clean && !fresh.some(({ seq }) => seq % SEGMENT_VERSIONS === 0)
        segment.clean = false
        const bytes = Buffer.from((canAppend ? fresh : [...segment.records.values(), ...fresh]).map(lineOf).join(''))
        await (canAppend
          ? this.#files.append(this.#path(number), bytes)
          : this.#files.replace(this.#path(number), bytes))
        for (const record of fresh) segment.records.set(idOf(record), record)
        Object.assign(segment, { clean: true, damagedLines: 0 })
      }
    })
  }

  remove(number: number): Promise<void> {
    return this.#serial.run(() => {
      this.#cache.delete(number)
      return this.#files.remove(this.#path(number))
    })
  }

  #path(number: number): string {
    return `${this.#folder}/${String(number).padStart(8, '0')}`
  }

  async #load(number: number): Promise<Segment> {
    const segment = this.#cache.get(number) ?? (await this.#read(number))
    this.#cache.delete(number)
    this.#cache.set(number, segment)
    if (this.#cache.size > CACHED_SEGMENTS) this.#cache.delete(this.#cache.keys().next().value as number)
    return segment
  }

  async #read(number: number): Promise<Segment> {
    const bytes = await this.#files.volume.read(this.#path(number))
    const lines = Buffer.from(bytes ?? [])
      .toString()
      .split('\n')
    lines.pop()
    const segment: Segment = { records: new Map(), damagedLines: 0, clean: false }
    for (const line of lines) {
      const json = line.slice(CHECK_DIGITS + 1)
      if (line.startsWith(`${sha256(json).slice(0, CHECK_DIGITS)} `)) {
        const record: VersionRecord = JSON.parse(json)
        segment.records.set(idOf(record), record)
      } else segment.damagedLines++
    }
    return segment
  }
}
