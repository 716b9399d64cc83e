import { WeightSyncError } from '../../../src/errors.js'
import type { Bucket } from '../../../src/node/archive/bucket.js'
import type { SimulatedEnv } from './env.js'
import type { Timeline } from './timeline.js'

/** Small, so that every listing has several. */
const PAGE = 16

export interface BucketObject {
  bytes: Uint8Array
  modified: number
  isDamaged?: boolean
}

/** An object store that all machines can reach. A call takes effect somewhere in its time, even if its caller dies. */
export class SimulatedBucket {
  objects = new Map<string, BucketObject>()
  outage: 'fails' | 'hangs' | undefined
  /** The share of calls that it refuses as too many. */
  throttling = 0
  isFull = false
  /** The machines whose keys it does not take. */
  readonly refused = new Set<string>()
  latencyMs = 20
  /** When its index last changed, and when each machine last began a listing of that which it finished. */
  changedAt = 0
  readonly listedAt = new Map<string, number>()
  afterPut: (machine: string, key: string) => void = () => {}
  readonly #timeline: Timeline

  constructor(timeline: Timeline) {
    this.#timeline = timeline
  }

  openedBy(machine: string, env: SimulatedEnv): Bucket {
    const call = <T>(work: () => T): Promise<T> => this.#call(machine, env, work)
    const change = (key: string, object: BucketObject | undefined): void => {
      if (object) this.objects.set(key, object)
      else this.objects.delete(key)
      if (key.includes('/index/')) this.changedAt = this.#timeline.now
    }
    let listingSince = 0
    return {
      location: 'sim://bucket',
      get: (key) => call(() => this.objects.get(key)?.bytes.slice()),
      put: (key, given) => {
        const bytes = new Uint8Array(given)
        return call(() => {
          if (this.isFull) throw new WeightSyncError('disk_full', 'The archive is full.')
          change(key, { bytes, modified: this.#timeline.now })
          this.afterPut(machine, key)
        })
      },
      list: (folder, after) =>
        call(() => {
          const left = [...this.objects].filter(([key]) => key.startsWith(folder) && key > (after ?? ''))
          const page = left.sort(([a], [b]) => (a < b ? -1 : 1)).slice(0, PAGE)
          const next = left.length > PAGE ? page[PAGE - 1][0] : undefined
          if (folder.endsWith('/index/') && after === undefined) listingSince = this.#timeline.now
          if (folder.endsWith('/index/') && next === undefined) this.listedAt.set(machine, listingSince)
          return { page: page.map(([key, { bytes, modified }]) => ({ key, size: bytes.length, modified })), next }
        }),
      folders: () => call(() => [...new Set([...this.objects.keys()].map((key) => key.split('/')[0]))]),
      remove: (key) => call(() => change(key, undefined)),
      close: () => {},
    }
  }

  async #call<T>(machine: string, env: SimulatedEnv, work: () => T): Promise<T> {
    const isThrottled = env.random() < this.throttling
    await this.#timeline.sleep(this.latencyMs * env.random())
    const answer = (async () => {
      if (this.outage === 'hangs') return new Promise<never>(() => {})
      if (this.outage) throw new WeightSyncError('unreachable', 'The archive is down.')
      if (this.refused.has(machine)) throw new WeightSyncError('forbidden', 'The archive refuses the keys.')
      if (isThrottled) throw new WeightSyncError('busy', 'The archive asks to slow down.')
      return work()
    })()
    answer.catch(() => {})
    await env.wait(this.latencyMs * env.random())
    return answer
  }
}
