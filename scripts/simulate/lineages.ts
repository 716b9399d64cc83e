// Fine-tunes and seeds: work that starts from weights which were published before.
import { WeightSyncError } from '../../src/errors.js'
import type { Published, PublishOptions } from '../../src/node/api.js'
import type { Seed } from '../../src/node/follow/seeder.js'
import { sourceOfTensors } from '../../src/weights/tensors/tensors.js'
import type { Journal } from './journal.js'
import type { Random } from './machine/random.js'
import type { Trainer } from './trainer.js'
import { shortName, type Weights } from './truth.js'

const RECENT = 3

export class Lineages {
  readonly #random: Random
  readonly #journal: Journal
  readonly #published: { version: Published; weights: Weights }[] = []
  readonly #bases = new Map<string, { base: string; weights: Weights }>()

  constructor(random: Random, journal: Journal) {
    this.#random = random
    this.#journal = journal
  }

  note(version: Published, weights: Weights): void {
    this.#published.push({ version, weights })
    if (version.base) this.#journal.note(`${shortName(version)} is based on ${shortName(version.base)}`)
  }

  /** As a rule the last of the model's versions that a trainer has published. */
  recent(model: string): { version: Published; weights: Weights } | undefined {
    return this.#published.filter(({ version }) => version.model === model).at(this.#random.oneOf(-1, -1, -1, -2))
  }

  any(model: string): { version: Published; weights: Weights } | undefined {
    return this.#random.pick(this.#published.filter(({ version }) => version.model === model).slice(-6))
  }

  /** A trainer that begins, or `isStartingOver`, mostly does so from a recent version. It names that at each step. */
  optionsFor(trainer: Trainer, isStartingOver = false): Pick<PublishOptions, 'base'> {
    const { name } = trainer.plan
    const isNew = isStartingOver || !this.#published.some(({ version }) => version.model === name)
    const from = isNew && this.#random.chance(0.8) ? this.#random.pick(this.#published.slice(-RECENT)) : undefined
    if (isNew) this.#bases.delete(name)
    if (from) {
      const { model, seq, id } = from.version
      trainer.startFrom(from.weights)
      this.#bases.set(name, { ...from, base: this.#random.oneOf(model, `${model}@${seq}`, `${model}@${id}`) })
    }
    return { base: this.#bases.get(name)?.base }
  }

  /** For each model its last whole version, its base, any weights at all, or a file that cannot be read. */
  seedsFor(models: readonly { name: string }[]): Map<string, Seed> {
    const seedOf = (name: string): Seed => {
      const whole = this.#published.findLast(({ version }) => version.model === name && !version.changedElements)
      const likely = this.#bases.get(name) ?? whole
      const chosen = this.#random.oneOf(whole, likely, likely, this.#random.pick(this.#published))
      const isUnreadable = this.#random.chance(0.1)
      return {
        use: async (_layout, _signal, work) => {
          if (chosen && !isUnreadable) return work(sourceOfTensors(chosen.weights))
          throw new WeightSyncError('io_error', 'The seed cannot be read.')
        },
        failed: ({ code, message }) =>
          this.#journal.check(code !== 'internal', 'no silent drop', `a seed of ${name} has met a bug: ${message}`),
        gave: ({ bytes, base }) =>
          this.#journal.note(`a seed of ${name} gave ${bytes} bytes${base ? ', as its base' : ''}`),
      }
    }
    return new Map(models.flatMap(({ name }) => (this.#random.chance(0.8) ? [[name, seedOf(name)]] : [])))
  }
}
