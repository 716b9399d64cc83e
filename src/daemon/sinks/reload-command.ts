import { WeightSyncError } from '../../errors.js'
import type { Log } from '../log/log.js'
import { runHook } from './hook.js'
import type { Delivery, Loader } from './sink.js'

interface ReloadOptions {
  command: string
  dir: string
  log: Log
  signal: AbortSignal
}

/** `--reload`: the version counts as served once the command has exited with 0. */
export class ReloadCommand implements Loader {
  readonly name = '--reload'
  readonly #options: ReloadOptions
  readonly #good = new Map<string, Delivery>()
  /** Nobody knows what a command that failed has left, so it runs again even for the version before. */
  readonly #failed = new Set<string>()

  constructor(options: ReloadOptions) {
    this.#options = options
  }

  serves(model: string): Delivery | undefined {
    return this.#failed.has(model) ? undefined : this.#good.get(model)
  }

  lastLoaded(model: string): Delivery | undefined {
    return this.#good.get(model)
  }

  async load(delivery: Delivery): Promise<void> {
    const { command, dir, log, signal } = this.#options
    const { model } = delivery.version
    this.#failed.add(model)
    const failure = await runHook({ flag: 'reload', command }, { dir, ...delivery }, log, signal)
    signal.throwIfAborted()
    if (failure) throw new WeightSyncError('not_serving', `It ${failure}`)
    this.#failed.delete(model)
    this.#good.set(model, delivery)
  }

  async drop(model: string): Promise<void> {
    this.#good.delete(model)
    this.#failed.delete(model)
  }
}
