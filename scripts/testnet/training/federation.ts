// The learning problem of the federated testnet, and the baselines that its result is held against.
import type { Tensors } from '../../../src/weights/tensors/tensors.js'
import { Random } from '../random.js'
import { Classifier } from './classifier.js'
import { drawDigits, type Example } from './digits.js'
import { descend } from './optimisers.js'

export const ROUNDS = 30
export const EXAMPLES_EACH = 2000
/** Each digit is known to two learners, and no two digits to the same two. */
export const SHARES = [
  [0, 1, 2, 3],
  [0, 4, 5, 6],
  [1, 4, 7, 8],
  [2, 5, 7, 9],
  [3, 6, 8, 9],
]

const HIDDEN = [48]
const HELD_OUT = 2000
const STEPS_A_ROUND = 25
const BATCH = 16
const RATE = 0.3
const MOMENTUM = 0.8

/** The rate falls towards 0 over the second half of the rounds. */
function train(model: Classifier, examples: Example[], random: Random, round: number): void {
  const rate = RATE * Math.min(1, 2 * (1 - round / ROUNDS))
  descend(model, examples, random, { steps: (STEPS_A_ROUND * examples.length) / EXAMPLES_EACH, batch: BATCH, rate })
}

export class Federation {
  readonly initial: Tensors
  readonly #seed: number
  readonly #momentum: number
  readonly #heldOut: Example[]
  readonly #learners: { examples: Example[]; random: Random; previous?: Classifier }[]

  /** Without `goesOn`, learners add no momentum of their own. Sparse uploads would feed it back, and diverge. */
  constructor(seed: number, { goesOn = true } = {}) {
    this.#momentum = goesOn ? MOMENTUM : 0
    const random = new Random(seed)
    this.initial = new Classifier(HIDDEN, random).tensors
    this.#heldOut = drawDigits(random, HELD_OUT)
    this.#learners = SHARES.map((digits) => ({
      examples: drawDigits(random, EXAMPLES_EACH, digits),
      random: random.fork(),
    }))
    this.#seed = random.word()
  }

  /** In percent, on held-out examples of all ten digits. */
  accuracy(tensors: Tensors): number {
    return new Classifier(HIDDEN).load(tensors).evaluate(this.#heldOut).accuracy
  }

  /** The accuracy after training in one place on these learners' data, with as many steps as they take together. */
  baseline(learners: number[]): number {
    const model = new Classifier(HIDDEN).load(this.initial)
    const examples = learners.flatMap((learner) => this.#learners[learner].examples)
    const random = new Random(this.#seed)
    for (let round = 0; round < ROUNDS; round++) train(model, examples, random, round)
    return this.accuracy(model.tensors)
  }

  /** One learner's work in a round. It first goes on along the last merge's movement, which is momentum by round. */
  learn(learner: number, round: number, base: Tensors): Tensors {
    const state = this.#learners[learner]
    const model = new Classifier(HIDDEN).load(base)
    const { parameters } = model
    for (const [index, before] of state.previous?.parameters.entries() ?? []) {
      parameters[index].set(parameters[index].map((value, at) => value + this.#momentum * (value - before[at])))
    }
    state.previous = new Classifier(HIDDEN).load(base)
    train(model, state.examples, state.random, round)
    return model.tensors
  }
}
