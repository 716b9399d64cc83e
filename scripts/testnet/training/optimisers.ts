import type { Random } from '../random.js'
import type { Classifier } from './classifier.js'
import type { Example } from './digits.js'

const BETAS = [0.9, 0.999]
const EPSILON = 1e-8

/** Returns a function that takes one step of Adam on a batch. */
export function adam(model: Classifier, rate: number): (batch: Example[]) => void {
  const { parameters } = model
  const moments = parameters.map(({ length }) => BETAS.map(() => new Float32Array(length)))
  let steps = 0
  return (batch) => {
    steps++
    const [meanScale, squareScale] = BETAS.map((beta) => 1 / (1 - beta ** steps))
    for (const [index, gradient] of model.gradients(batch).entries()) {
      const [mean, square] = moments[index]
      for (let at = 0; at < gradient.length; at++) {
        mean[at] += (1 - BETAS[0]) * (gradient[at] - mean[at])
        square[at] += (1 - BETAS[1]) * (gradient[at] ** 2 - square[at])
        parameters[index][at] -= (rate * mean[at] * meanScale) / (Math.sqrt(square[at] * squareScale) + EPSILON)
      }
    }
  }
}

/** Plain stochastic gradient descent, on batches drawn from `examples`. */
export function descend(
  model: Classifier,
  examples: Example[],
  random: Random,
  { steps, batch, rate }: { steps: number; batch: number; rate: number },
): void {
  const { parameters } = model
  for (let step = 0; step < steps; step++) {
    const gradients = model.gradients(Array.from({ length: batch }, () => random.pick(examples)))
    for (const [index, gradient] of gradients.entries()) {
      for (let at = 0; at < gradient.length; at++) parameters[index][at] -= rate * gradient[at]
    }
  }
}
