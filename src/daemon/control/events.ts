import { randomUUID } from 'node:crypto'
import { WeightSyncError } from '../../errors.js'
import type { VersionEvent, VersionRef } from '../../node/api.js'
import type { AttachedClient, HostedModel } from '../../node/daemon-api.js'
import type { Call } from './call.js'

const HEARTBEAT_MS = 15_000

/** The processes that follow a model through an open event stream. */
export class Clients {
  readonly #attached = new Map<string, AttachedClient>()

  holds(client: string, version: VersionRef): void {
    const attached = this.#attached.get(client)
    if (!attached) throw new WeightSyncError('not_found', "That client's event stream has closed. Open it again.")
    attached.holds(version)
  }

  /** Runs until the call is aborted. One line is in flight at a time, and only the newest version waits behind it. */
  async stream(call: Call, model: HostedModel): Promise<void> {
    const client = randomUUID()
    const attached = model.attach()
    let waiting: Omit<VersionEvent, 'changed'> | undefined
    let wake = (): void => {}
    const onVersion = ({ detail: { version, forked } }: CustomEvent<VersionEvent>): void => {
      waiting = { version, forked: forked || (waiting?.forked ?? false) }
      wake()
    }
    const heartbeat = setInterval(() => wake(), HEARTBEAT_MS)
    this.#attached.set(client, attached)
    model.addEventListener('version', onVersion)
    call.signal.addEventListener('abort', () => wake())
    try {
      await call.sendLine({ event: 'attached', client, version: model.version ?? null })
      while (!call.signal.aborted) {
        if (!waiting) await new Promise<void>((resolve) => (wake = resolve))
        const line = waiting ? { event: 'version', ...waiting } : { event: 'heartbeat' }
        waiting = undefined
        if (!call.signal.aborted) await call.sendLine(line)
      }
    } finally {
      clearInterval(heartbeat)
      model.removeEventListener('version', onVersion)
      this.#attached.delete(client)
      attached.close()
    }
  }
}
