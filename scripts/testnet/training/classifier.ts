import type { Tensors } from '../../../src/weights/tensors/tensors.js'
import type { Random } from '../random.js'
import { DIGITS, type Example, PIXELS } from './digits.js'

interface Layer {
  inputs: number
  /** A row for each output. */
  weight: Float32Array
  bias: Float32Array
}

function softmax(logits: Float32Array): Float32Array {
  const largest = Math.max(...logits)
  const powers = logits.map((logit) => Math.exp(logit - largest))
  const total = powers.reduce((sum, power) => sum + power, 0)
  return powers.map((power) => power / total)
}

function addScaled(
  to: Float32Array,
  at: number,
  scale: number,
  from: Float32Array,
  start: number,
  count: number,
): void {
  for (let index = 0; index < count; index++) to[at + index] += scale * from[start + index]
}

/** A multilayer perceptron with ReLUs and a cross-entropy loss. */
export class Classifier {
  readonly #layers: Layer[]

  /** Without `random`, every weight is 0. */
  constructor(hidden: number[], random?: Random) {
    const sizes = [PIXELS, ...hidden, DIGITS.length]
    this.#layers = sizes.slice(1).map((outputs, at) => {
      const inputs = sizes[at]
      const weight = new Float32Array(outputs * inputs).map(() => (random?.normal() ?? 0) * Math.sqrt(2 / inputs))
      return { inputs, weight, bias: new Float32Array(outputs) }
    })
  }

  get parameters(): Float32Array[] {
    return this.#layers.flatMap(({ weight, bias }) => [weight, bias])
  }

  /** Views of the parameters, in their order. */
  get tensors(): Tensors {
    return new Map(
      this.#layers.flatMap(({ inputs, weight, bias }, at) => [
        [`layers.${at}.weight`, { dtype: 'F32', shape: [bias.length, inputs], data: weight }],
        [`layers.${at}.bias`, { dtype: 'F32', shape: [bias.length], data: bias }],
      ]),
    )
  }

  load(tensors: Tensors): this {
    for (const [name, { data }] of this.tensors) (data as Float32Array).set(tensors.get(name)?.data as Float32Array)
    return this
  }

  /** Accuracy is in percent. */
  evaluate(examples: Example[]): { loss: number; accuracy: number } {
    let loss = 0
    let right = 0
    for (const { pixels, digit } of examples) {
      const odds = softmax(this.#forward(pixels)[this.#layers.length])
      loss -= Math.log(odds[digit])
      if (odds.indexOf(Math.max(...odds)) === digit) right++
    }
    return { loss: loss / examples.length, accuracy: (100 * right) / examples.length }
  }

  /** Of the batch's mean loss, in the order of `parameters`. */
  gradients(batch: Example[]): Float32Array[] {
    const gradients = this.parameters.map(({ length }) => new Float32Array(length))
    for (const { pixels, digit } of batch) {
      const values = this.#forward(pixels)
      let slopes = softmax(values[this.#layers.length]).map((odds, at) => (odds - Number(at === digit)) / batch.length)
      for (let at = this.#layers.length - 1; at >= 0; at--) {
        const { inputs, weight } = this.#layers[at]
        const input = values[at]
        // The pixels need no slopes.
        const earlier = new Float32Array(at > 0 ? inputs : 0)
        for (let row = 0; row < slopes.length; row++) {
          if (slopes[row] === 0) continue
          gradients[2 * at + 1][row] += slopes[row]
          addScaled(gradients[2 * at], row * inputs, slopes[row], input, 0, inputs)
          addScaled(earlier, 0, slopes[row], weight, row * inputs, earlier.length)
        }
        for (let column = 0; column < earlier.length; column++) if (input[column] <= 0) earlier[column] = 0
        slopes = earlier
      }
    }
    return gradients
  }

  /** Each layer's input, and then the logits. */
  #forward(pixels: Float32Array): Float32Array[] {
    const values = [pixels]
    for (const [at, { inputs, weight, bias }] of this.#layers.entries()) {
      const input = values[at]
      const floor = at === this.#layers.length - 1 ? -Infinity : 0
      const output = new Float32Array(bias.length)
      for (let row = 0; row < bias.length; row++) {
        let sum = bias[row]
        for (let column = 0, cell = row * inputs; column < inputs; column++, cell++) sum += weight[cell] * input[column]
        output[row] = Math.max(floor, sum)
      }
      values.push(output)
    }
    return values
  }
}
