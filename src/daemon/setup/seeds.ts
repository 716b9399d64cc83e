// The checkpoints of `run --seed`, and what the log says of them.
import { stat } from 'node:fs/promises'
import { openCheckpoint } from '../../checkpoints/open.js'
import { about } from '../../checkpoints/refusals.js'
import { formatBytes, quote, toWeightSyncError, type WeightSyncError } from '../../errors.js'
import type { WeightSync } from '../../node/api.js'
import type { Seed, SeedOutcome } from '../../node/follow/seeder.js'
import { nameVersion } from '../../node/sinks/sink.js'
import { nameByPosition } from '../../weights/tensors/fit.js'
import type { Layout } from '../../weights/tensors/layout.js'
import type { TensorSource } from '../../weights/tensors/source.js'
import type { Log } from '../log/log.js'

export class FileSeed implements Seed {
  readonly #about: { model: string; path: string }
  readonly #log: Log
  #lastFailure: string | undefined

  constructor(model: string, path: string, log: Log) {
    this.#about = { model, path }
    this.#log = log
  }

  /** Says at the start what will come of it, since a slip in the model's name would otherwise show nowhere. */
  async announce(node: WeightSync): Promise<void> {
    const { model, path } = this.#about
    if (node.model(model).version) return
    const message = `${quote(model)} will start from the seed ${quote(path)}, once a member has a model of that name.`
    await about(path, () => stat(path)).then(
      () => this.#log('info', 'seeding', message, this.#about),
      (error: unknown) => this.failed(toWeightSyncError(error)),
    )
  }

  async use<T>(layout: Layout, signal: AbortSignal, work: (source: TensorSource) => Promise<T>): Promise<T> {
    const { model, path } = this.#about
    const checkpoint = await openCheckpoint(path, { head: layout.tensors, bytes: true, isLocal: true, signal })
    this.#log('info', 'seeding', `Reading the seed of ${quote(model)}, ${quote(path)}.`, this.#about)
    try {
      return await work(checkpoint.format === 'spfc1' ? nameByPosition(checkpoint, layout.tensors) : checkpoint)
    } finally {
      await checkpoint.close()
    }
  }

  failed({ code, message }: WeightSyncError): void {
    if (message === this.#lastFailure) return
    this.#lastFailure = message
    const text = `The seed of ${quote(this.#about.model)} cannot be used, so the model is fetched without it. ${message}`
    this.#log('warn', 'seed', text, { ...this.#about, code })
  }

  gave({ copy, copyBytes, bytes, base }: SeedOutcome): void {
    const seed = `The seed of ${quote(this.#about.model)}`
    const share = `${formatBytes(bytes)} of the ${formatBytes(copyBytes)} of ${nameVersion(copy)}`
    const how = base ? `, as its base ${quote(base.model)} with a difference of ${formatBytes(base.bytes)}` : ''
    const message =
      bytes > 0
        ? `${seed} gave ${share}${how}.`
        : `${seed} gave nothing: no piece of it matches ${nameVersion(copy)}, from which this node has started.`
    this.#log(bytes > 0 ? 'info' : 'warn', 'seed', message, { ...this.#about, ...copy, bytes, copyBytes })
  }
}
