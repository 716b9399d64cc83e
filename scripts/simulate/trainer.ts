import type { Random } from './machine/random.js'
import type { ModelPlan } from './plan.js'
import type { Weights } from './truth.js'

const BIAS_VALUES = 16

/** A changed copy. */
export function stepFrom(weights: Weights, density: number, random: Random): Weights {
  return new Map(
    [...weights].map(([name, { dtype, shape, data: old }]) => {
      const data = old.slice()
      const stride = Math.round(1 / density)
      for (let at = random.int(0, Math.min(stride, data.length) - 1); at < data.length; at += stride)
        data[at] = random.next() - 0.5
      return [name, { dtype, shape, data }]
    }),
  )
}

/** Makes one model's weights, step after step. */
export class Trainer {
  readonly plan: ModelPlan
  readonly #random: Random
  #weights: Weights

  constructor(plan: ModelPlan, random: Random) {
    this.plan = plan
    this.#random = random
    this.#weights = this.#fresh(1)
  }

  step(): Weights {
    this.#weights = stepFrom(this.#weights, this.#random.chance(0.1) ? 1 : this.plan.density, this.#random)
    return this.#weights
  }

  changeLayout(): void {
    this.#weights = this.#fresh(this.#random.between(0.5, 1))
  }

  /** Takes over these values and a few more, as far as it has room, and lists its tensors the other way round. */
  startFrom(base: Weights): void {
    this.#weights = new Map(
      [...this.#weights].reverse().map(([name, { dtype, data: own }]) => {
        const theirs = base.get(name)?.data ?? own
        const data = own.slice(0, theirs.length + BIAS_VALUES)
        data.set(theirs.subarray(0, data.length))
        return [name, { dtype, shape: [data.length], data }]
      }),
    )
  }

  metadata(tag: string): Record<string, string> {
    return this.plan.metadataBytes > 0 ? { tag, notes: 'x'.repeat(this.plan.metadataBytes) } : { tag }
  }

  #fresh(share: number): Weights {
    const zeros = (length: number): NonNullable<ReturnType<Weights['get']>> => ({
      dtype: 'F32',
      shape: [length],
      data: new Float32Array(length),
    })
    const values = Math.floor((share * this.plan.bytes) / 4) - BIAS_VALUES
    return stepFrom(
      new Map([
        ['weight', zeros(values)],
        ['bias', zeros(BIAS_VALUES)],
      ]),
      1,
      this.#random,
    )
  }
}
