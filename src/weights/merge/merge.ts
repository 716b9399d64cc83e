import { quote, WeightSyncError } from '../../errors.js'
import { addsNonFinite } from '../codecs/block-codec.js'
import { checkTensors, matchTensors } from '../tensors/checked-tensors.js'
import type { Layout } from '../tensors/layout.js'
import { allocate, assemble, bytesOf, type Tensor, type TensorsInput, type TypedTensors } from '../tensors/tensors.js'
import { checkMergeRule, type MergeStrategy, mergeBlock, type Vote } from './block.js'

export { blockMovement, MERGE_STRATEGIES, type MergeStrategy, mergeBlock, type Vote } from './block.js'

export interface MergeContribution {
  /** The learner's whole model. It touched the elements whose bits differ from the base's. */
  tensors: TensorsInput
  /** Its weight, by default 1. One that is not positive leaves it out. */
  samples?: number
}

export interface MergeOptions {
  /** By default `contributor-mean`. */
  strategy?: MergeStrategy
  /** The share that `trimmed-mean` drops from each end, by default 0.2. */
  trim?: number
  /** Names of tensors that keep the base's values. `*` matches any run of characters. */
  exclude?: readonly string[]
}

export interface MergeResult {
  tensors: TypedTensors
  /** How many elements some contribution touched. */
  mergedElements: number
  /** How many contributions were handed in, counting those that their weight left out. */
  contributors: number
  /** The L2 norm of the result minus the base, over the tensors that are averaged. */
  deltaNorm: number
}

/** Taking each literal part at its first place leaves the most room for the rest, so nothing needs backtracking. */
function matches(name: string, pattern: string): boolean {
  const [first, ...middle] = pattern.split('*')
  const last = middle.pop()
  if (last === undefined) return name === first
  if (!name.startsWith(first)) return false
  let position = first.length
  for (const part of middle) {
    const found = name.indexOf(part, position)
    if (found < 0) return false
    position = found + part.length
  }
  return name.length - position >= last.length && name.endsWith(last)
}

/** A pattern covers the whole name, and `*` matches any run of characters. */
export function isExcluded(name: string, patterns: readonly string[]): boolean {
  return patterns.some((pattern) => matches(name, pattern))
}

/** Excluding any name of a tied group excludes the group, which goes by its owner's name. */
export function excludedOwners(layout: Layout, patterns: readonly string[]): Set<string> {
  const excluded = layout.tensors.filter(({ name }) => isExcluded(name, patterns))
  return new Set(excluded.map(({ name, tiedTo }) => tiedTo ?? name))
}

function checkArguments(contributions: readonly MergeContribution[], exclude: readonly string[]): void {
  if (!Array.isArray(contributions) || !contributions.every((contribution) => contribution?.tensors)) {
    throw new WeightSyncError('bad_argument', 'The contributions must be an array of { tensors, samples }.')
  }
  if (!Array.isArray(exclude) || !exclude.every((pattern) => typeof pattern === 'string')) {
    throw new WeightSyncError('bad_argument', '`exclude` must be an array of tensor names or patterns.')
  }
  contributions.forEach(({ samples = 1 }, index) => {
    if (typeof samples === 'number' && samples !== Number.POSITIVE_INFINITY) return
    throw new WeightSyncError(
      'bad_samples',
      `Contribution ${index} has ${quote(String(samples))} as its samples. Give a finite number.`,
    )
  })
}

/** Folds contributions into new tensors, in the order given, and changes none of its arguments. */
export function merge(
  base: TensorsInput,
  contributions: readonly MergeContribution[],
  options: MergeOptions = {},
): MergeResult {
  const { strategy = 'contributor-mean', trim = 0.2, exclude = [] } = options
  checkMergeRule({ strategy, trim })
  checkArguments(contributions, exclude)
  const { layout, read } = checkTensors(base)
  const excluded = excludedOwners(layout, exclude)
  const voters = contributions.flatMap(({ tensors, samples: weight = 1 }, index) =>
    weight > 0 ? [{ index, weight, read: matchTensors(layout, tensors, `contribution ${index}`) }] : [],
  )

  const tensors = assemble(layout, (owner) => allocate(owner))
  let mergedElements = 0
  let sumSquares = 0
  for (const block of layout.blocks) {
    const { name, dtype } = block.tensor
    const head = read(block)
    const target = bytesOf((tensors.get(name) as Tensor).data, block.offset, block.length)
    if (excluded.has(name)) {
      target.set(head)
      continue
    }
    const votes = voters.map(({ index, weight, read }): Vote => {
      const values = read(block)
      if (!addsNonFinite(dtype, head, values)) return { values, weight }
      throw new WeightSyncError(
        'non_finite',
        `Contribution ${index} puts NaN or infinity in tensor ${quote(name)}. Leave it out, and check that learner.`,
      )
    })
    const merged = mergeBlock(dtype, head, votes, { strategy, trim })
    target.set(merged.bytes)
    mergedElements += merged.mergedElements
    sumSquares = Math.min(sumSquares + merged.sumSquares, Number.MAX_VALUE)
  }
  return { tensors, mergedElements, contributors: contributions.length, deltaNorm: Math.sqrt(sumSquares) }
}
