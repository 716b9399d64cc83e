// What a merge must come to, worked out apart from the node's own code.
import type { RoundPolicy, Version, VersionRef } from '../../src/node/api.js'
import { Random } from './machine/random.js'
import type { ModelPlan } from './plan.js'
import type { Weights } from './truth.js'

const ROUND_MS = 3000
const TOP_K = 0.05
const STALE_WEIGHT = 0.5
const TOLERANCE = 1e-4

export interface Part {
  base: Weights
  weights: Weights
  from: VersionRef
  /** The same in all of a model's. */
  buffers: string[]
}

type Merge = NonNullable<Version['merge']>
export type Momentum = ReadonlyMap<string, Float64Array>

/** Fixed for a model. */
export function policyFor({ bytes }: ModelPlan): Partial<RoundPolicy> {
  const random = new Random(bytes + 1)
  return {
    ...{ deadline: ROUND_MS, takeover: ROUND_MS },
    ...(random.chance(0.6) && { outerLr: 0.7, outerMomentum: 0.5, outerWarmup: random.oneOf(0, 0, 1) }),
    ...(random.chance(0.35) && { topK: TOP_K }),
    ...(random.chance(0.3) && { maxStaleness: 2, staleWeight: STALE_WEIGHT }),
    ...(random.chance(0.3) ? { minimum: random.int(1, 2), grace: 500 } : random.chance(0.7) && { quorum: 1 }),
  }
}

const dataOf = (weights: Weights, name: string): Float32Array => weights.get(name)?.data ?? new Float32Array()

/** The weighted mean of the steps of those who took one. */
function meanStep(name: string, length: number, { contributors }: Merge, parts: Part[]): Float64Array {
  const [sums, shares] = [new Float64Array(length), new Float64Array(length)]
  for (const [at, { base, weights }] of parts.entries()) {
    const share = contributors[at].samples * STALE_WEIGHT ** (contributors[at].staleness ?? 0)
    const [old, next] = [dataOf(base, name), dataOf(weights, name)]
    for (let index = 0; index < length; index++) {
      if (next[index] === old[index]) continue
      sums[index] += share * (next[index] - old[index])
      shares[index] += share
    }
  }
  return sums.map((sum, index) => sum / (shares[index] || 1))
}

/** Which changes a sparse upload holds depends on all before it, so only their number is checked. */
function isSparse(
  merged: Weights,
  before: Weights,
  { contributors, outer, mergedElements }: Merge,
  buffers: string[],
): boolean {
  const [most, moved] = [...merged].reduce(
    ([limit, count], [name, { data }]) => {
      const old = dataOf(before, name)
      const each = buffers.includes(name) ? data.length : TOP_K * data.length + Math.ceil(data.length / 4096)
      return [limit + each * contributors.length, count + data.filter((value, index) => value !== old[index]).length]
    },
    [0, 0],
  )
  const isWithin = mergedElements <= most || !contributors.every(({ lossy }) => lossy)
  return isWithin && (outer !== undefined || moved <= mergedElements)
}

/** `carried` is the momentum that the parent left, if that is known. */
export function judgeMerge(
  merge: Merge,
  parts: Part[],
  { before, merged, carried }: { before: Weights; merged: Weights; carried: Momentum | undefined },
): { isRight: boolean; left?: Momentum } {
  if (![...merged.values()].every(({ data }) => data.every(Number.isFinite))) return { isRight: false }
  const [{ buffers }] = parts
  const isBetween = (name: string) => (value: number, index: number) => {
    const given = [before, ...parts.map(({ weights }) => weights)].map((each) => dataOf(each, name)[index])
    return value > Math.min(...given) - TOLERANCE && value < Math.max(...given) + TOLERANCE
  }
  if (!buffers.every((name) => dataOf(merged, name).every(isBetween(name)))) return { isRight: false }
  if (merge.contributors.some(({ lossy }) => lossy)) return { isRight: isSparse(merged, before, merge, buffers) }
  const isCarried = merge.outer && merge.state === 'carried'
  if (isCarried && !carried) return { isRight: true }
  const { lr = 1, momentum = 0 } = merge.outer ?? {}
  const left = new Map<string, Float64Array>()
  const isRight = [...merged].every(([name, { data }]) => {
    if (buffers.includes(name)) return true
    const old = dataOf(before, name)
    const steps = meanStep(name, data.length, merge, parts)
    const earlier = isCarried ? carried?.get(name) : undefined
    const velocity = steps.map((step, index) => momentum * (earlier?.[index] ?? 0) + step)
    left.set(name, velocity)
    return data.every(
      (value, index) => Math.abs(value - old[index] - lr * (steps[index] + momentum * velocity[index])) < TOLERANCE,
    )
  })
  return { isRight, left }
}
