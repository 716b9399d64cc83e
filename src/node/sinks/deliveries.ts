import { raceSignal } from 'race-signal'
import type { Mirrored, ServiceOptions, VersionEvent } from '../api.js'
import type { HostedNode } from '../daemon-api.js'
import { sharedController } from '../runtime/waiting.js'
import { Courier } from './courier.js'
import { makeMirror } from './mirror/folders.js'
import { mirrorSink } from './mirror/mirror.js'
import { MirroredModels } from './mirror/mirrored-models.js'
import type { Sink, SinkNeeds } from './sink.js'

export interface DeliveryOptions extends Pick<ServiceOptions, 'dir' | 'mirror' | 'channel' | 'models'> {
  /** How many replaced folders of the mirror stay past their grace. */
  spare?: number
  log?: SinkNeeds['log']
  /** Gives each model's sinks after the mirror. */
  readers?(signal: AbortSignal): (model: string) => Sink[]
}

/** Gives each model a courier, which takes its versions to the mirror, the engines and the commands. */
export class Deliveries {
  readonly #node: HostedNode
  readonly #options: DeliveryOptions
  readonly #stop = sharedController()
  readonly #couriers = new Map<string, Courier>()
  readonly #mirrored: MirroredModels
  readonly #sinksOf: (model: string) => Sink[]
  readonly #onVersion = ({ detail }: CustomEvent<VersionEvent>): void => this.#courier(detail.version.model).moved()
  readonly #onDeleted = ({ detail }: CustomEvent<{ model: string }>): void => this.#courier(detail.model).deleted()

  constructor(node: HostedNode, options: DeliveryOptions) {
    const { dir, mirror: root, spare = 1, log = () => {} } = options
    const needs = { node, log, signal: this.#stop.signal }
    const readersOf = options.readers?.(needs.signal)
    this.#node = node
    this.#options = options
    this.#mirrored = new MirroredModels(dir)
    this.#sinksOf = (model) => {
      const readers = readersOf?.(model) ?? []
      return root ? [mirrorSink({ root, model, spare, models: this.#mirrored, readers }, needs), ...readers] : readers
    }
  }

  /** It has attached to every model by the time that it first waits. */
  async start(): Promise<void> {
    const node = this.#node
    const { mirror, channel, models: followed = [] } = this.#options
    const mirrored = mirror ? this.#mirrored.load() : []
    node.addEventListener('version', this.#onVersion)
    node.addEventListener('deleted', this.#onDeleted)
    for (const name of Object.keys(node.status().models)) if (node.model(name).version) this.#courier(name).moved()
    if (mirror) await makeMirror(mirror)
    // Deleted while the node was starting, or just before a crash; or not yet promoted to the node's channel.
    for (const name of await mirrored) {
      const { head, version } = node.model(name)
      if ((!head || channel) && !version && (followed.length === 0 || followed.includes(name)))
        this.#courier(name).deleted()
    }
  }

  /** For a node with a mirror. */
  async mirrored(name: string, signal: AbortSignal): Promise<Mirrored> {
    for (;;) {
      await this.#node.model(name).waitFor(1, { signal })
      const outcome = await raceSignal(this.#courier(name).prepared(), signal)
      if (outcome instanceof Error) throw outcome
      if (outcome?.path && outcome.folder)
        return { version: outcome.version, path: outcome.path, folder: outcome.folder }
    }
  }

  async close(): Promise<void> {
    this.#node.removeEventListener('version', this.#onVersion)
    this.#node.removeEventListener('deleted', this.#onDeleted)
    this.#stop.abort()
    await Promise.all([...this.#couriers.values()].map((courier) => courier.close()))
  }

  #courier(name: string): Courier {
    const [node, { signal }] = [this.#node, this.#stop]
    const label = this.#options.mirror ? 'mirror' : 'delivery'
    const courier =
      this.#couriers.get(name) ??
      new Courier({ node, model: node.model(name), sinks: this.#sinksOf(name), label, signal })
    this.#couriers.set(name, courier)
    return courier
  }
}
