import { raceSignal } from 'race-signal'
import type { Clock } from '../../clock.js'
import { hasCode, printable, toWeightSyncError, WeightSyncError } from '../../errors.js'
import { parseStrictJson } from '../../framing/strict-json.js'
import { peerField, sha256 } from '../../history/records/record.js'
import { withSignals } from '../runtime/waiting.js'
import type { Bucket, StoredObject } from './bucket.js'

/** A call may take so long, and longer by its size. */
const PATIENCE = { ms: 15_000, bytesPerMs: 16 }
const MAX_RECORD_BYTES = 32 * 2 ** 20
const MAX_LISTED = { objects: 4_000_000, pages: 10_000 }
const AT_ONCE = 16

/** Stands for any name in a key. */
export const slotOf = (name: string): string => sha256(name).slice(0, 32)

/** Runs `work` on several at once. After a failure it begins no more, and throws once the others have ended. */
export async function eachAtOnce<T>(items: Iterable<T>, work: (item: T) => Promise<unknown>): Promise<void> {
  const left = [...items].reverse()
  const worker = async (): Promise<void> => {
    while (left.length > 0) await work(left.pop() as T)
  }
  const stop = (error: unknown): never => {
    left.length = 0
    throw error
  }
  const workers = Array.from({ length: Math.min(AT_ONCE, left.length) }, () => worker().catch(stop))
  await Promise.allSettled(workers)
  await Promise.all(workers)
}

/** One mesh's part of a bucket. Every call has a deadline, and nothing that is read is trusted. */
export class Objects {
  readonly traffic = { read: 0, written: 0 }
  /** When a put last ended well. */
  putAt = -Infinity
  readonly #needs: { bucket: Bucket; mesh: string; clock: Clock; stopped: AbortSignal }

  constructor(needs: { bucket: Bucket; mesh: string; clock: Clock; stopped: AbortSignal }) {
    this.#needs = needs
  }

  get location(): string {
    return this.#needs.bucket.location
  }

  async get(key: string, most: number, expected = most): Promise<Uint8Array | undefined> {
    const { bucket, mesh } = this.#needs
    const bytes = await this.#call(expected, (signal) => bucket.get(`${mesh}/${key}`, most, signal))
    this.traffic.read += bytes?.length ?? 0
    return bytes
  }

  /** `check` is given its JSON, and throws unless that is the record which the key names. */
  async record<T>(key: string, check: (json: unknown) => Promise<T>): Promise<T | undefined> {
    const bytes = await this.get(key, MAX_RECORD_BYTES, 2 ** 19)
    try {
      return bytes && (await check(parseStrictJson(bytes, 'It')))
    } catch (error) {
      throw hasCode(error, 'unsupported_version', 'over_budget') ? error : this.damage(key, error)
    }
  }

  async put(key: string, content: Uint8Array | object): Promise<void> {
    const { bucket, mesh, clock } = this.#needs
    const bytes = content instanceof Uint8Array ? content : Buffer.from(JSON.stringify(content))
    await this.#call(bytes.length, (signal) => bucket.put(`${mesh}/${key}`, bytes, signal))
    this.traffic.written += bytes.length
    this.putAt = clock.now()
  }

  /** With keys that are relative to `folder`. */
  async list(folder: string): Promise<StoredObject[]> {
    const { bucket, mesh } = this.#needs
    const prefix = `${mesh}/${folder}/`
    const found: StoredObject[] = []
    let next: string | undefined
    for (let pages = 0; pages < MAX_LISTED.pages && found.length < MAX_LISTED.objects; pages++) {
      const listed = await this.#call(0, (signal) => bucket.list(prefix, next, signal))
      for (const { key, ...facts } of listed.page) found.push({ key: key.slice(prefix.length), ...facts })
      next = listed.next
      if (next === undefined) return found
    }
    throw new WeightSyncError('too_large', `${this.#pathOf(folder)} has too many objects. Delete those of others.`)
  }

  remove(keys: readonly string[]): Promise<void> {
    const { bucket, mesh } = this.#needs
    return eachAtOnce(keys, (key) => this.#call(0, (signal) => bucket.remove(`${mesh}/${key}`, signal)))
  }

  async otherMeshes(): Promise<string[]> {
    const { bucket, mesh } = this.#needs
    const names = await this.#call(0, (signal) => bucket.folders(signal))
    return names.filter((name) => name !== mesh && peerField.safeParse(name).success)
  }

  damage(key: string, cause: unknown): WeightSyncError {
    const remedy = 'Delete that object, and a writer that has its content puts it back.'
    const message = `The archive's ${this.#pathOf(key)} is damaged. ${toWeightSyncError(cause).message} ${remedy}`
    return new WeightSyncError('damaged', message, { cause })
  }

  lack(key: string): WeightSyncError {
    return new WeightSyncError('gone', `The archive lacks ${this.#pathOf(key)}. A writer that has it puts it back.`)
  }

  #pathOf(key: string): string {
    return printable(`${this.location}/${this.#needs.mesh}/${key}`)
  }

  /** A folder's calls cannot be ended, so they are left behind. */
  #call<T>(bytes: number, work: (signal: AbortSignal) => Promise<T>): Promise<T> {
    const { clock, stopped } = this.#needs
    const ms = PATIENCE.ms + bytes / PATIENCE.bytesPerMs
    const message = `The archive ${printable(this.location)} has not answered within ${Math.round(ms / 1000)} s.`
    const error = (): Error => new WeightSyncError('unreachable', `${message} Check it, and the way to it.`)
    return withSignals([stopped], (signal) => raceSignal(work(signal), signal), { clock, ms, error })
  }
}
