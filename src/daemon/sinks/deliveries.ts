import type { VersionEvent } from '../../node/api.js'
import type { HostedNode } from '../../node/daemon-api.js'
import { sharedController } from '../../node/runtime/waiting.js'
import type { Log } from '../log/log.js'
import type { Settings } from '../setup/settings.js'
import { Courier } from './courier.js'
import { createEngines, type EngineSettings } from './engines/engines.js'
import { MirroredModels } from './mirror/mirrored-models.js'
import { ReloadCommand } from './reload-command.js'
import type { Loader } from './sink.js'

export interface DeliveryOptions {
  dir: string
  settings: EngineSettings & Pick<Settings, 'mirror-keep' | 'on-version' | 'reload'>
  log: Log
}

/** Gives each model a courier, which takes its versions to the mirror, the engines and the commands. */
export class Deliveries {
  readonly #node: HostedNode
  readonly #options: DeliveryOptions
  readonly #stop = sharedController()
  readonly #couriers = new Map<string, Courier>()
  readonly #mirrored: MirroredModels
  readonly #loadersOf: (model: string) => Loader[]
  readonly #onVersion = ({ detail }: CustomEvent<VersionEvent>): void => this.#courier(detail.version.model).moved()
  readonly #onDeleted = ({ detail }: CustomEvent<{ model: string }>): void => this.#courier(detail.model).deleted()

  constructor(node: HostedNode, options: DeliveryOptions) {
    const { dir, settings, log } = options
    const { signal } = this.#stop
    const enginesOf = createEngines(settings, dir, signal)
    const commands = settings.reload ? [new ReloadCommand({ command: settings.reload, dir, log, signal })] : []
    this.#node = node
    this.#options = options
    this.#mirrored = new MirroredModels(dir)
    this.#loadersOf = (model) => [...enginesOf(model), ...commands]
  }

  /** It has attached to every model by the time that it first waits. */
  async start(): Promise<void> {
    const node = this.#node
    const { mirror, model: followed = [] } = this.#options.settings
    const mirrored = mirror ? this.#mirrored.load() : []
    node.addEventListener('version', this.#onVersion)
    node.addEventListener('deleted', this.#onDeleted)
    for (const name of Object.keys(node.status().models)) if (node.model(name).version) this.#courier(name).moved()
    // Deleted while the node was starting, or just before a crash.
    for (const name of await mirrored) {
      const { head, version } = node.model(name)
      if (!head && !version && (followed.length === 0 || followed.includes(name))) this.#courier(name).deleted()
    }
  }

  async close(): Promise<void> {
    this.#node.removeEventListener('version', this.#onVersion)
    this.#node.removeEventListener('deleted', this.#onDeleted)
    this.#stop.abort()
    await Promise.all([...this.#couriers.values()].map((courier) => courier.close()))
  }

  #courier(name: string): Courier {
    const { dir, settings, log } = this.#options
    const { mirror: root, 'mirror-keep': spare = 1, 'on-version': onVersion } = settings
    const courier =
      this.#couriers.get(name) ??
      new Courier({
        node: this.#node,
        model: this.#node.model(name),
        mirror: root ? { root, spare, models: this.#mirrored } : undefined,
        loaders: this.#loadersOf(name),
        signal: this.#stop.signal,
        dir,
        onVersion,
        log,
      })
    this.#couriers.set(name, courier)
    return courier
  }
}
