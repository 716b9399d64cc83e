import { setTimeout as sleep } from 'node:timers/promises'
import { hasCode, quote, toWeightSyncError } from '../errors.js'
import type { Version, VersionEvent } from '../node/api.js'
import type { AttachedClient, HostedModel, HostedNode } from '../node/daemon-api.js'
import { backOff } from '../node/runtime/back-off.js'
import { type HookFacts, runHook } from './hook.js'
import type { Log } from './log.js'
import { mirrorVersion } from './mirror.js'
import { MirrorLinks } from './mirror-links.js'
import { nameVersion } from './node-log.js'
import type { ProblemLog } from './problem-log.js'

const RETRY_MS = { first: 1000, most: 30_000 }
/** A copy in the mirror, with its header, and with what the store writes meanwhile. */
const HEADROOM = 2

export interface DeliveryOptions {
  dir: string
  mirror?: string
  onVersion?: string
  log: Log
  problems: ProblemLog
}

/**
 * Takes each model's live version to the mirror and then to the hook. A model has one delivery at a time, and the
 * next one takes whatever is live by then, so a slow disk or command skips versions and never queues them.
 */
export class Deliveries {
  readonly #node: HostedNode
  readonly #options: DeliveryOptions
  readonly #stop = new AbortController()
  readonly #running = new Map<string, Promise<void>>()
  /** The mirror follows as any client does, so that `publish --wait` and `/readyz` wait for its folder. */
  readonly #clients = new Map<string, AttachedClient>()
  readonly #links = new Map<string, MirrorLinks>()
  readonly #onVersion = ({ detail }: CustomEvent<VersionEvent>): void => this.#wake(detail.version.model)

  constructor(node: HostedNode, options: DeliveryOptions) {
    this.#node = node
    this.#options = options
  }

  start(): void {
    this.#node.addEventListener('version', this.#onVersion)
    for (const name of Object.keys(this.#node.status().models)) this.#wake(name)
  }

  async close(): Promise<void> {
    this.#node.removeEventListener('version', this.#onVersion)
    this.#stop.abort()
    await Promise.all(this.#running.values())
    for (const client of this.#clients.values()) client.close()
  }

  #wake(name: string): void {
    const model = this.#node.model(name)
    if (!model.version || this.#running.has(name)) return
    if (this.#options.mirror && !this.#clients.has(name)) this.#clients.set(name, model.attach({ isDaemons: true }))
    this.#running.set(name, this.#catchUp(model))
  }

  async #catchUp(model: HostedModel): Promise<void> {
    const { dir, mirror, onVersion, log, problems } = this.#options
    const { signal } = this.#stop
    let delivered: string | undefined
    let failures = 0
    do {
      try {
        const facts = await (mirror ? this.#switch(model, mirror) : { version: model.version as Version })
        delivered = facts.version.id
        failures = 0
        if (onVersion && !signal.aborted) await runHook(onVersion, { dir, ...facts }, log, signal)
      } catch (error) {
        if (signal.aborted) break
        const { code, message } = toWeightSyncError(error)
        const what = mirror ? 'The mirror of' : '--on-version for'
        problems.add({ code, model: model.name, message: `${what} ${quote(model.name)} is behind: ${message}` })
        await sleep(backOff(failures++, RETRY_MS), undefined, { signal }).catch(() => {})
      }
    } while (model.version?.id !== delivered && !signal.aborted)
    this.#running.delete(model.name)
  }

  async #switch(model: HostedModel, mirror: string): Promise<Omit<HookFacts, 'dir'>> {
    const { signal } = this.#stop
    const lease = await model.open(undefined, { signal })
    const { version } = lease
    const links = this.#links.get(model.name) ?? new MirrorLinks()
    this.#links.set(model.name, links)
    const write = (): Promise<string> => mirrorVersion(mirror, lease, links, signal)
    const path = await write()
      .catch(async (error: unknown) => {
        if (!hasCode(toWeightSyncError(error), 'disk_full')) throw error
        // If the store lies on the same disk, its spare versions make way.
        const files = [...(await lease.files()).values()].reduce((sum, { length }) => sum + length, 0)
        await this.#node.freeDisk(HEADROOM * (version.modelBytes + files))
        return write()
      })
      .finally(() => lease.release())
    this.#clients.get(model.name)?.holds(version)
    const fields = { model: model.name, seq: version.seq, id: version.id, path }
    this.#options.log('info', 'mirror', `${quote(path)} holds ${nameVersion(version)}.`, fields)
    return { version, path }
  }
}
