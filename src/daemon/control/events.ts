import { randomUUID } from 'node:crypto'
import { z } from 'zod'
import { WeightSyncError } from '../../errors.js'
import type { VersionEvent, VersionRef } from '../../node/api.js'
import type { AttachedClient, HostedModel } from '../../node/daemon-api.js'
import { backOff } from '../../node/runtime/back-off.js'
import type { Call } from './call.js'
import { BODIES } from './parameters.js'

const HEARTBEAT_MS = 15_000
const RETRY_MS = { first: 1000, most: 30_000 }

export const FAILURE = BODIES.holds.extend({
  message: z.string().min(1),
  /** It no longer has the version that it held before. */
  lost: z.boolean().optional(),
  /** It wants to hear of the version again, after a back-off. */
  retry: z.boolean().optional(),
})
type Failure = z.infer<typeof FAILURE>

type News = ({ event: 'version' } & Omit<VersionEvent, 'changed'>) | { event: 'deleted' }

/** One open event stream. One line is in flight at a time, and only the newest news waits behind it. */
class Stream {
  readonly #model: HostedModel
  readonly #attached: AttachedClient
  #waiting: News | undefined
  #failures = 0
  #retry: NodeJS.Timeout | undefined
  #wake = (): void => {}

  readonly #onVersion = ({ detail: { version, forked } }: CustomEvent<VersionEvent>): void => {
    this.#failures = 0
    const before = this.#waiting
    this.#tell({
      event: 'version',
      version,
      forked: forked || (before?.event === 'version' ? before.forked : !!before),
    })
  }
  readonly #onDeleted = (): void => this.#tell({ event: 'deleted' })

  constructor(model: HostedModel) {
    this.#model = model
    this.#attached = model.attach()
  }

  holds(version: VersionRef): void {
    clearTimeout(this.#retry)
    this.#attached.holds(version)
  }

  fails({ message, lost, retry, ...failed }: Failure): void {
    if (lost) this.#attached.holds(null)
    this.#attached.fails(failed, message)
    clearTimeout(this.#retry)
    const again = (): void => {
      const { version } = this.#model
      if (version?.id === failed.id && !this.#waiting) this.#tell({ event: 'version', version, forked: false })
    }
    if (retry) this.#retry = setTimeout(again, backOff(this.#failures++, RETRY_MS))
  }

  async run(call: Call, client: string): Promise<void> {
    const model = this.#model
    const heartbeat = setInterval(() => this.#wake(), HEARTBEAT_MS)
    model.addEventListener('version', this.#onVersion)
    model.addEventListener('deleted', this.#onDeleted)
    call.signal.addEventListener('abort', () => this.#wake())
    try {
      await call.sendLine({ event: 'attached', client, version: model.version ?? null })
      while (!call.signal.aborted) {
        if (!this.#waiting) await new Promise<void>((resolve) => (this.#wake = resolve))
        const line = this.#waiting ?? { event: 'heartbeat' }
        this.#waiting = undefined
        if (!call.signal.aborted) await call.sendLine(line)
      }
    } finally {
      clearInterval(heartbeat)
      clearTimeout(this.#retry)
      model.removeEventListener('version', this.#onVersion)
      model.removeEventListener('deleted', this.#onDeleted)
      this.#attached.close()
    }
  }

  #tell(news: News): void {
    this.#waiting = news
    this.#wake()
  }
}

/** The processes that follow a model through an open event stream. */
export class Clients {
  readonly #streams = new Map<string, Stream>()

  holds(client: string, version: VersionRef): void {
    this.#find(client).holds(version)
  }

  fails(client: string, failure: Failure): void {
    this.#find(client).fails(failure)
  }

  /** Runs until the call is aborted. */
  async stream(call: Call, model: HostedModel): Promise<void> {
    const client = randomUUID()
    const stream = new Stream(model)
    this.#streams.set(client, stream)
    await stream.run(call, client).finally(() => this.#streams.delete(client))
  }

  #find(client: string): Stream {
    const stream = this.#streams.get(client)
    if (stream) return stream
    throw new WeightSyncError('not_found', "That client's event stream has closed. Open it again.")
  }
}
