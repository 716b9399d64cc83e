// What the testnet publishes: a model that it trains, or the user's checkpoints.
import { basename } from 'node:path'
import type { Context } from '../../src/cli/context.js'
import { count } from '../../src/cli/format.js'
import { withCheckpoint } from '../../src/cli/weights-input.js'
import type { BodyFacts } from '../../src/daemon/control/weights-body.js'
import { castSource } from '../../src/weights/tensors/cast.js'
import type { TensorSource } from '../../src/weights/tensors/source.js'
import { sourceOfTensors } from '../../src/weights/tensors/tensors.js'
import { Random } from './random.js'
import { Classifier } from './training/classifier.js'
import { drawDigits } from './training/digits.js'
import { adam } from './training/optimisers.js'

const TRAINING = { hidden: [512, 512], steps: 20, batch: 40, rate: 2e-5, heldOut: 100 }

export interface Step {
  label: string
  source: TensorSource
  facts: BodyFacts
  /** On held-out data, if the testnet trains the model. */
  loss?: number
}

export interface Series {
  title: string
  length: number
  /** Call it once for each `at`, in order. The step is valid until `use` settles. */
  withStep<T>(at: number, use: (step: Step) => Promise<T>): Promise<T>
}

/** As in fine-tuning: f32 master weights and a low rate, so that most bf16 weights stay as they were. */
export function trainingSeries(seed: number): Series {
  const random = new Random(seed)
  const model = new Classifier(TRAINING.hidden, random)
  const heldOut = drawDigits(random, TRAINING.heldOut)
  const train = adam(model, TRAINING.rate)
  const size = model.parameters.reduce((sum, { length }) => sum + length, 0)
  return {
    title: `Training a classifier of ${count(size, 'parameter')} with Adam, and publishing each step in bf16.`,
    length: TRAINING.steps,
    withStep(at, use) {
      if (at > 0) train(drawDigits(random, TRAINING.batch))
      const { loss } = model.evaluate(heldOut)
      const source = castSource(sourceOfTensors(model.tensors), 'BF16')
      return use({ label: `step ${at}, loss ${loss.toFixed(4)}`, source, facts: { step: BigInt(at) }, loss })
    },
  }
}

/** Opens each once at the start, so that a wrong path is refused before any daemon runs. */
export async function checkpointSeries(context: Context, paths: string[]): Promise<Series> {
  for (const path of paths) await withCheckpoint(context, path, {}, async () => {})
  return {
    title: `Publishing ${count(paths.length, 'checkpoint')} in turn.`,
    length: paths.length,
    withStep: (at, use) =>
      withCheckpoint(context, paths[at], {}, (source) =>
        use({ label: basename(paths[at]), source, facts: { step: source.step, metadata: source.metadata } }),
      ),
  }
}
