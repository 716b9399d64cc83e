import { quote, WeightSyncError } from '../../errors.js'
import { parentOf, type VersionRecord, type VersionRef } from '../records/model-records.js'
import { idOf } from '../records/record.js'
import type { VersionLog } from './version-log.js'

/** A `seq` on the current branch, an id or its start, or a version. */
export type Selector = number | string | VersionRef

interface Records {
  readonly model: string
  readonly log: VersionLog
  readonly retained: ReadonlyMap<string, { version: VersionRecord }>
  record(version: VersionRef): Promise<VersionRecord | undefined>
}

export const MAX_LEFT = 1000
/** Fewer digits than this are a `seq`; more could only be the start of an id. */
const SEQ_TEXT = /^\d{1,11}$/
const ID_TEXT = /^[0-9a-f]{4,64}$/

/** A selector in one of two forms: a `seq`, or the start of an id with its `seq` if that is known. */
export function parseSelector(selector: Selector): { seq?: number; id?: string } {
  if (typeof selector === 'number' && Number.isSafeInteger(selector) && selector >= 0) return { seq: selector }
  if (typeof selector === 'string' && SEQ_TEXT.test(selector)) return { seq: Number(selector) }
  if (typeof selector === 'string' && ID_TEXT.test(selector.toLowerCase())) return { id: selector.toLowerCase() }
  if (typeof selector === 'object' && Number.isSafeInteger(selector?.seq) && ID_TEXT.test(selector.id)) {
    return { seq: selector.seq, id: selector.id }
  }
  throw new WeightSyncError(
    'bad_argument',
    `${quote(String(selector))} is not a version. Give a seq, or at least 4 hex digits of an id.`,
  )
}

/** One head and its ancestors. */
export class Branch {
  readonly head: VersionRecord | undefined
  /** From this `seq` up, the log holds every ancestor. */
  readonly floor: number
  readonly #records: Records

  constructor(records: Records, head: VersionRecord | undefined, floor: number) {
    this.#records = records
    this.head = head
    this.floor = floor
  }

  /** Newest first, until the floor or a missing record. */
  async *walk(from = this.head): AsyncGenerator<VersionRecord> {
    for (let version = from; version; ) {
      yield version
      const parent = parentOf(version)
      version = parent && parent.seq >= this.floor ? await this.#records.record(parent) : undefined
    }
  }

  async at(seq: number): Promise<VersionRecord | undefined> {
    const { head } = this
    if (!head || seq < this.floor || seq > head.seq) return undefined
    // Where the log holds one record of a `seq`, that is the ancestor. So the walk starts just above any fork.
    let from = head
    for (let above = seq; above < head.seq; above++) {
      const records = await this.#records.log.at(above)
      if (records.length !== 1) continue
      from = records[0]
      break
    }
    for await (const version of this.walk(from)) if (version.seq === seq) return version
    return undefined
  }

  async includes({ seq, id }: VersionRef): Promise<boolean> {
    const version = await this.at(seq)
    return version !== undefined && idOf(version) === id
  }

  /** The versions, newest first, that would no longer be on it if these records ended in the head. */
  async leftBy(records: readonly VersionRecord[]): Promise<VersionRecord[]> {
    const staying = new Set([records[0].parent, ...records.map(idOf)])
    const left: VersionRecord[] = []
    for await (const version of this.walk()) {
      if (version.seq < records[0].seq - 1 || staying.has(idOf(version)) || left.push(version) === MAX_LEFT) break
    }
    return left
  }

  async find(selector: Selector): Promise<VersionRecord | undefined> {
    const { seq, id } = parseSelector(selector)
    if (id !== undefined)
      return seq !== undefined && id.length === 64 ? this.#records.record({ seq, id }) : this.#byId(id)
    const found = await this.at(seq ?? 0)
    if (found) return found
    // Below the floor only retained versions are left. And the start of an id can be all digits.
    const older = [...this.#records.retained.values()].filter(({ version }) => version.seq === seq && seq < this.floor)
    if (older.length === 1) return older[0].version
    return typeof selector === 'string' && selector.length >= 6 ? this.#byId(selector) : undefined
  }

  async resolve(selector: Selector): Promise<VersionRecord> {
    const version = await this.find(selector)
    if (version) return version
    const name = typeof selector === 'object' ? selector.id : selector
    const remedy = this.head
      ? `Its head here is version ${this.head.seq}; \`log\` lists the rest.`
      : 'It has none here yet.'
    throw new WeightSyncError('not_found', `Model ${quote(this.#records.model)} has no version ${name}. ${remedy}`)
  }

  async #byId(start: string): Promise<VersionRecord | undefined> {
    const { log, retained } = this.#records
    const known = retained.get(start)?.version
    if (known) return known
    let found: VersionRecord | undefined
    for (const { number } of log.segments().reverse()) {
      for (const [id, version] of (await log.segment(number)).records) {
        if (!id.startsWith(start)) continue
        if (start.length >= 12) return version
        if (found)
          throw new WeightSyncError('bad_argument', `Several versions' ids start with ${start}. Give more digits.`)
        found = version
      }
    }
    return found
  }
}
