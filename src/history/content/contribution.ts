// A contribution's entries, which may say more than the model's dtype can hold, or only its largest changes.

import { createHash } from 'node:crypto'
import { quote, WeightSyncError } from '../../errors.js'
import type { Entry } from '../../framing/entries.js'
import { addsNonFinite, decodeBlock, encodeBlock, UNCHANGED } from '../../weights/codecs/block-codec.js'
import { checksumOf, sumBlocks } from '../../weights/codecs/checksum.js'
import { decodeTopK, takeTopK } from '../../weights/codecs/top-k.js'
import { decodeWide, encodeWide, widened } from '../../weights/codecs/wide.js'
import { isNarrow } from '../../weights/merge/carry.js'
import { blockMovement, type Vote } from '../../weights/merge/merge.js'
import { pickUnits, touchedBy } from '../../weights/merge/sparse.js'
import { clamp } from '../../weights/merge/tally.js'
import { eachBlock, type Pacing } from '../../weights/pacing.js'
import { type DType, unitBytes } from '../../weights/tensors/dtypes.js'
import { elementsOf, type FloatDType, floatWriter, largestFinite, readFloats } from '../../weights/tensors/floats.js'
import type { Block } from '../../weights/tensors/layout.js'
import { scanOf, type TensorSource, type VersionSource } from '../../weights/tensors/source.js'
import type { ContributionRecord, PieceRef } from '../records/model-records.js'
import type { Reservation } from '../store/reservation.js'
import { entryOfPlanes, joinPlanes, takePlanes } from './carried.js'
import { checkChecksum, checksumIn, checkUnaltered, hasSums } from './checks.js'
import { EntryWriter } from './entry-writer.js'
import { type Entries, EntryCursor, type PieceReader } from './payload.js'

/** Codecs that only a contribution has. */
const WIDE = 0x80
export const TOP_K = 0x81

const LARGEST_F32 = largestFinite('F32')

const takesSteps = (dtype: DType): dtype is 'F64' | 'F32' | 'F16' | 'BF16' =>
  isNarrow(dtype) || dtype === 'F32' || dtype === 'F64'

/** What an entry says of a block. Its `values` are valid only until the next block is decoded. */
export function voteOf(dtype: DType, base: Uint8Array, entry: Entry | undefined): Omit<Vote, 'weight' | 'base'> {
  if (!entry) return { values: base }
  if (entry.codec === WIDE && isNarrow(dtype))
    return { values: base, wide: decodeWide(widened(dtype, base), entry.bytes) }
  if (entry.codec === TOP_K && takesSteps(dtype))
    return { values: base, steps: decodeTopK(entry.bytes, base.length / unitBytes(dtype)) }
  return { values: decodeBlock(dtype, base, entry) }
}

/** `after` minus `before`. Nothing if an element has changed to what `dtype` cannot hold, or to NaN or infinity. */
function differences(dtype: FloatDType, before: ArrayLike<number>, after: ArrayLike<number>): Float64Array | undefined {
  const steps = new Float64Array(before.length)
  const largest = largestFinite(dtype)
  for (let i = 0; i < steps.length; i++) {
    if (Object.is(after[i], before[i])) continue
    if (!(Math.abs(after[i]) <= largest)) return undefined
    steps[i] = Number.isFinite(before[i]) ? after[i] - before[i] : Infinity
  }
  return steps
}

function sumOfSquares(steps: ArrayLike<number>): number {
  let sum = 0
  for (let i = 0; i < steps.length; i++) sum += steps[i] * steps[i]
  return Math.min(sum, Number.MAX_VALUE)
}

/** Decodes a contribution whole, and gives the L2 norm of its movement. Throws if it could not be merged. */
export async function measureContribution(
  { record, base }: { record: ContributionRecord; base: VersionSource },
  read: PieceReader,
  pacing: Pacing,
): Promise<number> {
  const entries = new EntryCursor(record.pieces, read)
  const { ofBlock, ofModel } = checksumIn(record)
  const checks = new BigUint64Array(base.layout.blocks.length)
  let sumSquares = 0
  await eachBlock(base.layout, pacing, async (block) => {
    const { name, dtype } = block.tensor
    const entry = await entries.take(block.index)
    const before = await base.readBlock(block)
    checks[block.index] = hasSums(record) ? base.blockSums[block.index] : ofBlock(before)
    if (!entry) return
    const { values: decoded, wide, steps } = voteOf(dtype, before, entry)
    const refusal = (): Error => new WeightSyncError('non_finite', `Tensor ${quote(name)} holds NaN or infinity.`)
    if (wide || steps) {
      const moved = wide ? differences(dtype as FloatDType, widened(dtype, before), wide) : steps
      if (!moved) throw refusal()
      sumSquares += sumOfSquares(moved)
      return
    }
    const values = new Uint8Array(decoded)
    if (addsNonFinite(dtype, before, values)) throw refusal()
    checks[block.index] = ofBlock(values)
    const touched = touchedBy(dtype, block.length, [entry])
    const [from, to] = [before, values].map((bytes) => (touched ? pickUnits(bytes, unitBytes(dtype), touched) : bytes))
    sumSquares += blockMovement(dtype, from, to)
  })
  await entries.finish()
  checkChecksum(ofModel(checks), record.checksum, 'the contribution')
  return Math.sqrt(sumSquares)
}

export interface Sparsity {
  share: number
  /** What is left of the unsent changes after a round. */
  decay: number
  /** The owners of the tensors that are sent whole. */
  whole: ReadonlySet<string>
  unsent: Entries
  /** Contributions that were refused. */
  returned: readonly Entries[]
}

export interface WrittenContribution {
  pieces: PieceRef[]
  checksum: string
  /** Only with a sparsity, and not if the weights are such that a writer will refuse them. */
  left?: { unsent: PieceRef[]; digest: string }
}

function numbersOf(dtype: FloatDType, bytes: Uint8Array): Float64Array {
  const numbers = new Float64Array(bytes.length / unitBytes(dtype))
  readFloats(dtype, bytes, numbers)
  return numbers
}

/** What is unsent of a block, with what has come back. Call it for every block, in order. */
async function owedOf({ index, tensor, length }: Block, { unsent, returned }: Sparsity): Promise<Float32Array> {
  const count = length / unitBytes(tensor.dtype)
  const owed = (await takePlanes(unsent, index, count, { remainder: true })).remainder as Float32Array
  for (const entries of returned) {
    const entry = await entries.take(index)
    const steps = entry?.codec === TOP_K ? decodeTopK(entry.bytes, count) : []
    for (let i = 0; i < steps.length; i++) owed[i] = clamp(owed[i] + steps[i], -LARGEST_F32, LARGEST_F32)
  }
  return owed
}

/** `given` has the base's layout, except that a narrow tensor may be F32. It keeps one block of each at a time. */
export async function writeContribution(
  base: TensorSource & VersionSource,
  given: TensorSource,
  reservation: Reservation,
  { sparsity, ...pacing }: Pacing & { sparsity?: Sparsity },
): Promise<WrittenContribution> {
  const { layout } = base
  const [sent, unsent] = [new EntryWriter(layout, reservation), new EntryWriter(layout, reservation)]
  const [bases, givens] = [scanOf(base), scanOf(given)]
  const sums = base.blockSums.slice()
  const digest = createHash('sha256')
  let isSpoiled = false

  const sendExactly = async (block: Block, before: Uint8Array, after: Uint8Array): Promise<void> => {
    const {
      index,
      tensor: { dtype },
    } = block
    if (after.length === before.length) {
      const { codec, bytes, added, nonFinite } = encodeBlock(dtype, before, after)
      sums[index] += added
      isSpoiled ||= nonFinite
      if (codec !== UNCHANGED) await sent.add({ block: index, codec, bytes })
      return
    }
    const [old, next] = [widened(dtype, before), elementsOf('F32', after) as Float32Array]
    const rounded = new Uint8Array(before)
    const write = floatWriter(dtype as FloatDType, rounded)
    for (let i = 0; i < next.length; i++) if (!Object.is(next[i], old[i])) write(i, next[i])
    // Weights that the dtype holds as they are go in its own codecs, which are shorter.
    if (widened(dtype, rounded).every((value, i) => Object.is(value, next[i])))
      return sendExactly(block, before, rounded)
    isSpoiled ||= !differences(dtype as FloatDType, old, next)
    await sent.add({ block: index, codec: WIDE, bytes: encodeWide(old, next) as Uint8Array })
  }

  await eachBlock(layout, pacing, async (block) => {
    const { name, dtype } = block.tensor
    const givenAs = given.layout.get(name)?.dtype as DType
    const scale = unitBytes(givenAs) / unitBytes(dtype)
    const after = new Uint8Array(await givens.read(name, block.offset * scale, block.length * scale))
    const before = await bases.read(name, block.offset, block.length)
    checkUnaltered(base, block, sumBlocks(before))
    if (sparsity) digest.update(after)
    const owed = sparsity && (await owedOf(block, sparsity))
    if (!owed || !takesSteps(dtype) || sparsity.whole.has(name)) return sendExactly(block, before, after)
    const moved = differences(dtype, numbersOf(dtype, before), numbersOf(givenAs as FloatDType, after))
    if (moved?.every((step) => Math.abs(step) <= LARGEST_F32)) {
      for (let i = 0; i < owed.length; i++)
        owed[i] = clamp(sparsity.decay * owed[i] + moved[i], -LARGEST_F32, LARGEST_F32)
      const steps = takeTopK(owed, sparsity.share)
      if (steps) await sent.add({ block: block.index, codec: TOP_K, bytes: steps })
    } else await sendExactly(block, before, after)
    const left = joinPlanes({ remainder: owed })
    if (left) await unsent.add(entryOfPlanes(block.index, left))
  })
  const written = { pieces: await sent.finish(), checksum: checksumOf(sums) }
  if (!sparsity || isSpoiled) return written
  return { ...written, left: { unsent: await unsent.finish(), digest: digest.digest('hex') } }
}
