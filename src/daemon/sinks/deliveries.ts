import type { VersionEvent } from '../../node/api.js'
import type { HostedNode } from '../../node/daemon-api.js'
import { sharedController } from '../../node/runtime/waiting.js'
import type { Log } from '../log/log.js'
import type { Settings } from '../setup/settings.js'
import { onVersionSink, reloadSink } from './commands.js'
import { Courier } from './courier.js'
import { createEngines, type EngineSettings } from './engines/engines.js'
import { makeMirror } from './mirror/folders.js'
import { mirrorSink } from './mirror/mirror.js'
import { MirroredModels } from './mirror/mirrored-models.js'
import type { Sink } from './sink.js'

export interface DeliveryOptions {
  dir: string
  settings: EngineSettings & Pick<Settings, 'channel' | 'mirror-keep' | 'on-version' | 'reload'>
  log: Log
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
    const { dir, settings, log } = options
    const { mirror: root, 'mirror-keep': spare = 1, reload, 'on-version': onVersion } = settings
    const needs = { node, dir, log, signal: this.#stop.signal }
    const enginesOf = createEngines(settings, needs)
    const commands = [reload ? reloadSink(reload, needs) : [], onVersion ? onVersionSink(onVersion, needs) : []].flat()
    this.#node = node
    this.#options = options
    this.#mirrored = new MirroredModels(dir)
    this.#sinksOf = (model) => {
      const readers = [...enginesOf(model), ...commands]
      return root ? [mirrorSink({ root, model, spare, models: this.#mirrored, readers }, needs), ...readers] : readers
    }
  }

  /** It has attached to every model by the time that it first waits. */
  async start(): Promise<void> {
    const node = this.#node
    const { mirror, channel, model: followed = [] } = this.#options.settings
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

  async close(): Promise<void> {
    this.#node.removeEventListener('version', this.#onVersion)
    this.#node.removeEventListener('deleted', this.#onDeleted)
    this.#stop.abort()
    await Promise.all([...this.#couriers.values()].map((courier) => courier.close()))
  }

  #courier(name: string): Courier {
    const [node, { signal }] = [this.#node, this.#stop]
    const label = this.#options.settings.mirror ? 'mirror' : 'delivery'
    const courier =
      this.#couriers.get(name) ??
      new Courier({ node, model: node.model(name), sinks: this.#sinksOf(name), label, signal })
    this.#couriers.set(name, courier)
    return courier
  }
}
