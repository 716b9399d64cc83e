import { expect, test } from 'vitest'
import { Random } from '../../../scripts/testnet/random.js'
import { Classifier } from '../../../scripts/testnet/training/classifier.js'
import { drawDigits } from '../../../scripts/testnet/training/digits.js'
import { EXAMPLES_EACH, Federation, ROUNDS, SHARES } from '../../../scripts/testnet/training/federation.js'
import { merge } from '../../../src/weights/merge/merge.js'

test('gradients match finite differences', () => {
  const random = new Random(1)
  const model = new Classifier([6, 5], random)
  const batch = drawDigits(random, 4)
  for (const bias of [1, 3]) model.parameters[bias].fill(0.3)
  const gradients = model.gradients(batch)
  for (const [index, values] of model.parameters.entries()) {
    for (let at = 0; at < values.length; at += 3) {
      const value = values[at]
      const [below, above] = [-1e-4, 1e-4].map((nudge) => {
        values[at] = value + nudge
        return model.evaluate(batch).loss
      })
      values[at] = value
      expect(gradients[index][at]).toBeCloseTo((above - below) / 2e-4, 2)
    }
  }
})

test('merged rounds end within 3 points of central training', { timeout: 600_000 }, () => {
  const federation = new Federation(1)
  const learners = [...SHARES.keys()]
  let base = federation.initial
  for (let round = 0; round < ROUNDS; round++) {
    const learned = learners.map((at) => ({ tensors: federation.learn(at, round, base), samples: EXAMPLES_EACH }))
    base = merge(base, learned).tensors
  }
  const central = federation.baseline(learners)
  expect(central).toBeGreaterThan(95)
  expect(federation.accuracy(base)).toBeGreaterThan(central - 3)
  expect(federation.baseline([0])).toBeLessThanOrEqual(40)
})
