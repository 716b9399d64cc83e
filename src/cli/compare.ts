import { ENTRY_HEADER_BYTES } from '../framing/entries.js'
import { encodeBlock } from '../weights/codecs/block-codec.js'
import { realPacing, timeSlicer } from '../weights/pacing.js'
import { unitBytes } from '../weights/tensors/dtypes.js'
import { BLOCK_BYTES, formatShape, sameShape, type TensorSpec, tensorBytes } from '../weights/tensors/layout.js'
import type { TensorSource } from '../weights/tensors/source.js'

/** A stream has `keep`, and is best read in its own order. */
export type Side = TensorSource & { keep?(name: string): void }

interface Counts {
  /** Of a packed dtype, bytes. */
  elements: number
  changedElements: number
  /** The L2 norm of the floats' movement. */
  movement: number
  /** The encoded change. */
  deltaBytes: number
}

export interface Comparison extends Counts {
  identical: boolean
  /** The size of the tensors that were compared. */
  bytes: number
  compared: number
  /** A tensor that is tied on both sides counts once, under its first name. */
  changed: (Counts & { name: string })[]
  onlyInA: string[]
  onlyInB: string[]
  mismatched: { name: string; a: string; b: string }[]
}

const describe = ({ dtype, shape }: TensorSpec): string => `${dtype} ${formatShape(shape)}`

/** One tensor for each distinct pair of owners. An owner that is in two pairs is kept for a second read. */
function distinctPairs(a: Side, b: Side, specs: TensorSpec[]): TensorSpec[] {
  const ownersOf = (name: string): string[] => [a, b].map(({ layout }) => layout.get(name)?.tiedTo ?? name)
  const pairs = new Map<string, TensorSpec>()
  const seen = [new Set<string>(), new Set<string>()]
  for (const spec of specs) {
    const owners = ownersOf(spec.name)
    if (pairs.has(JSON.stringify(owners))) continue
    pairs.set(JSON.stringify(owners), spec)
    for (const [at, side] of [a, b].entries()) {
      if (seen[at].has(owners[at])) side.keep?.(owners[at])
      seen[at].add(owners[at])
    }
  }
  return [...pairs.values()]
}

/** Matches tensors by name, and compares their bits. */
export async function compare(
  a: Side,
  b: Side,
  options: { signal: AbortSignal; onBytes(done: number, total: number): void },
): Promise<Comparison> {
  const only = (side: Side, other: Side): string[] =>
    side.layout.tensors.filter(({ name }) => !other.layout.get(name)).map(({ name }) => name)
  const mismatched: Comparison['mismatched'] = []
  const alike = (b.keep && !a.keep ? b : a).layout.tensors.filter(({ name }) => {
    const [inA, inB] = [a.layout.get(name), b.layout.get(name)]
    if (!inA || !inB) return false
    if (inA.dtype === inB.dtype && sameShape(inA.shape, inB.shape)) return true
    mismatched.push({ name, a: describe(inA), b: describe(inB) })
    return false
  })

  const specs = distinctPairs(a, b, alike)
  const bytes = specs.reduce((sum, spec) => sum + tensorBytes(spec), 0)
  const breathe = timeSlicer(realPacing({ signal: options.signal }))
  const tensors: Comparison['changed'] = []
  let done = 0
  for (const spec of specs) {
    const { name, dtype } = spec
    const size = tensorBytes(spec)
    const counts = { name, elements: size / unitBytes(dtype), changedElements: 0, movement: 0, deltaBytes: 0 }
    for (let offset = 0; offset < size; offset += BLOCK_BYTES) {
      const length = Math.min(BLOCK_BYTES, size - offset)
      const block = encodeBlock(dtype, await a.read(name, offset, length), await b.read(name, offset, length))
      counts.changedElements += block.changed
      counts.movement += block.movement
      if (block.changed > 0) counts.deltaBytes += ENTRY_HEADER_BYTES + block.bytes.length
      done += length
      options.onBytes(done, bytes)
      await breathe()
    }
    tensors.push({ ...counts, movement: Math.sqrt(counts.movement) })
  }

  const sum = (of: (counts: Counts) => number): number => tensors.reduce((total, counts) => total + of(counts), 0)
  const changed = tensors.filter(({ changedElements }) => changedElements > 0)
  const [onlyInA, onlyInB] = [only(a, b), only(b, a)]
  return {
    identical: [changed, onlyInA, onlyInB, mismatched].every((list) => list.length === 0),
    compared: specs.length,
    bytes,
    elements: sum(({ elements }) => elements),
    changedElements: sum(({ changedElements }) => changedElements),
    movement: Math.sqrt(sum(({ movement }) => movement ** 2)),
    deltaBytes: sum(({ deltaBytes }) => deltaBytes),
    changed,
    onlyInA,
    onlyInB,
    mismatched,
  }
}
