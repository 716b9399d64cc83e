// A block's change as bytes, and back. docs/codecs.md defines the formats, and the kernel does the work.
import { WeightSyncError } from '../../errors.js'
import { checkBlockLength, getKernel } from '../kernel/kernel.js'
import { type DType, unitBytes } from '../tensors/dtypes.js'
import { BLOCK_BYTES } from '../tensors/layout.js'
import { exponentField, NON_FINITE_BITS } from './float-bits.js'
import { decodeMeanOfTopK, MEAN_OF_TOP_K } from './top-k.js'

export const UNCHANGED = 0
export const RAW = 1
/** Only format 1 and SPFC 2 have it. */
const SPARSE = 2
const DENSE = 3
export const STEPS = 5
const XOR = 6

/** The share of its units up to which a change is kept as a list of them, and is not tried in the dense codec. */
export const FEW = 1 / 8
/** Up to this share it is tried as steps. Past it, the dense codec is the shorter for real training steps. */
const MOST = 1 / 2
/** A scaled block cannot be undone, so it is used only where that saves much. */
const SCALED_FROM = { share: 1 / 2, bytes: BLOCK_BYTES / 4 }

export interface Coded {
  codec: number
  /** Never longer than the block. */
  bytes: Uint8Array
}

/** What a change comes to. */
export interface ChangeFacts {
  /** In units. */
  changed: number
  /** For display: the sum of the squares of the finite differences for F16, BF16, F32 and F64, and otherwise 0. */
  movement: number
  /** Whether a changed element is now NaN or infinite. */
  nonFinite: boolean
}

/** Its `bytes` are valid only until the kernel is next used. `added` is what the block's sum gains, modulo 2^64. */
export type EncodedBlock = Coded & ChangeFacts & { added: bigint }

const NO_CHANGE: EncodedBlock = {
  ...{ codec: UNCHANGED, bytes: new Uint8Array(0), added: 0n },
  ...{ changed: 0, movement: 0, nonFinite: false },
}

function becameNonFinite(dtype: DType, before: number, after: number, bytes: number): boolean {
  const bits = NON_FINITE_BITS[dtype]
  return !!bits && getKernel().run.becameNonFinite(unitBytes(dtype), before, after, bytes, bits.mask, bits.pattern) > 0
}

function movementOf(dtype: DType, before: number, after: number, bytes: number): number {
  if (dtype !== 'F16' && dtype !== 'BF16' && dtype !== 'F32' && dtype !== 'F64') return 0
  return getKernel().run[`movement${dtype}`](before, after, bytes)
}

/** Codes the changes that the kernel has listed as steps, however long that is. */
export function encodeListed(dtype: DType, changed: number): EncodedBlock {
  if (changed === 0) return NO_CHANGE
  const kernel = getKernel()
  const { at, run } = kernel
  const unit = unitBytes(dtype)
  return {
    codec: STEPS,
    bytes: kernel.view(at.CODED, run.writeSteps(unit, changed)),
    added: run.sumChanges(unit, changed),
    changed,
    movement: movementOf(dtype, at.OLD_VALUES, at.NEW_VALUES, changed * unit),
    nonFinite: becameNonFinite(dtype, at.OLD_VALUES, at.NEW_VALUES, changed * unit),
  }
}

/** Keeps the shortest of the codecs that suit its share of changes. If that is few, the kernel is left with their list. */
export function encodeBlock(dtype: DType, base: Uint8Array, next: Uint8Array): EncodedBlock & { baseSum: bigint } {
  const { length } = base
  const unit = unitBytes(dtype)
  checkBlockLength(length, unit)
  if (next.length !== length)
    throw new WeightSyncError('bad_argument', `A block of ${length} bytes cannot become one of ${next.length}.`)
  const kernel = getKernel()
  const { at, run } = kernel
  const units = length / unit
  kernel.load(at.BASE, base)
  kernel.load(at.NEXT, next)
  const baseSum = BigInt.asUintN(64, run.sumOf(at.BASE, length))
  const changed = run.compareUnits(unit, units)
  if (changed > 0 && changed <= units * MOST) run.gatherChanges(unit, units)
  const listed = changed <= units * MOST ? encodeListed(dtype, changed) : undefined
  const encoded = listed ?? {
    ...{ codec: XOR, bytes: next, changed, added: run.sumOf(at.NEXT, length) - baseSum },
    movement: movementOf(dtype, at.BASE, at.NEXT, length),
    nonFinite: becameNonFinite(dtype, at.BASE, at.NEXT, length),
  }
  const { shift, mask } = exponentField(dtype)
  const mayScale = changed > units * SCALED_FROM.share && length >= SCALED_FROM.bytes
  const dense = changed > units * FEW ? run.writeDense(unit, units, shift, mayScale ? mask : 0) : length
  if (dense < Math.min(length, encoded.bytes.length))
    return { ...encoded, baseSum, codec: DENSE, bytes: kernel.view(at.CODED_DENSE, dense) }
  if (changed === 0 || encoded.bytes.length < length) return { ...encoded, baseSum }
  run.xorInto(at.NEXT, at.BASE, length)
  return { ...encoded, baseSum, codec: XOR, bytes: kernel.view(at.NEXT, length) }
}

/** How many units a block in the steps codec claims to change. */
export const countOfSteps = (bytes: Uint8Array): number => (bytes[0] | (bytes[1] << 8) | (bytes[2] << 16)) & 0x7ffff

export const canBeUndone = ({ codec, bytes }: Coded): boolean =>
  codec === STEPS || codec === XOR || (codec === DENSE && bytes[0] === 0)

/** `isBack` undoes it, if it `canBeUndone`. */
export type Directed = Coded & { isBack?: boolean }

function malformed({ codec, bytes }: Coded, length: number): WeightSyncError {
  return new WeightSyncError(
    'malformed',
    `${bytes.length} bytes are not a valid change, in codec ${codec}, to a block of ${length} bytes. ` +
      'The delta is damaged or was made for other weights; make it again from this base.',
  )
}

/** Has the kernel list the indices and steps of a block in the steps codec, and counts them. */
export function listSteps(unit: number, length: number, coded: Directed): number {
  const kernel = getKernel()
  if (coded.bytes.length > length) throw malformed(coded, length)
  kernel.load(kernel.at.CODED, coded.bytes)
  const count = kernel.run.readSteps(unit, length / unit, coded.bytes.length, coded.isBack ? -1 : 1)
  if (count === 0) throw malformed(coded, length)
  return count
}

/** Changes the block in RESULT, and says whether the bytes were well formed. */
function decodeOne(dtype: DType, length: number, coded: Directed): boolean {
  const { codec, bytes, isBack } = coded
  const kernel = getKernel()
  const { at, run } = kernel
  const unit = unitBytes(dtype)
  const { shift, mask } = exponentField(dtype)
  if (codec > XOR)
    throw new WeightSyncError(
      'unsupported_version',
      `A block uses codec ${codec}, which this release does not know. Upgrade weightsync.`,
    )
  if (codec === UNCHANGED) return bytes.length === 0
  if (codec === STEPS) run.stepResult(unit, listSteps(unit, length, coded))
  else if (codec === MEAN_OF_TOP_K)
    kernel.load(at.RESULT, decodeMeanOfTopK(dtype, kernel.view(at.RESULT, length).slice(), bytes))
  else {
    if (bytes.length > length || (bytes.length === 0 && codec !== RAW)) return false
    kernel.load(codec === RAW ? at.RESULT : at.CODED, bytes)
    if (codec === SPARSE) return run.readSparse(unit, length / unit, bytes.length, shift, mask) > 0
    if (codec === DENSE) return run.readDense(unit, length / unit, bytes.length, shift, mask, isBack ? -1 : 1) > 0
    if (codec === XOR) run.xorInto(at.RESULT, at.CODED, length)
    return bytes.length === length
  }
  return true
}

/**
 * What the changes make of a block, one after another. It is read-only, and valid until the next block is decoded.
 * Success means only that they were well formed: the caller checks the sum.
 */
export function decodeBlock(dtype: DType, base: Uint8Array, ...changes: Directed[]): Uint8Array {
  const { length } = base
  checkBlockLength(length, unitBytes(dtype))
  const kernel = getKernel()
  kernel.load(kernel.at.RESULT, base)
  for (const coded of changes) if (!decodeOne(dtype, length, coded)) throw malformed(coded, length)
  return kernel.view(kernel.at.RESULT, length)
}

/** Whether a block has NaN or infinity where its bits differ from the base's. A base may hold a mask of -inf. */
export function addsNonFinite(dtype: DType, base: Uint8Array, values: Uint8Array): boolean {
  const kernel = getKernel()
  kernel.load(kernel.at.BASE, base)
  kernel.load(kernel.at.NEXT, values)
  return becameNonFinite(dtype, kernel.at.BASE, kernel.at.NEXT, base.length)
}

/** Whether any element is NaN or infinite. `bytes` are whole elements, and may be longer than a block. */
export function hasNonFinite(dtype: DType, bytes: Uint8Array): boolean {
  if (!NON_FINITE_BITS[dtype]) return false
  const kernel = getKernel()
  for (let offset = 0; offset < bytes.length; offset += BLOCK_BYTES) {
    const block = bytes.subarray(offset, offset + BLOCK_BYTES)
    kernel.load(kernel.at.BASE, block)
    if (becameNonFinite(dtype, kernel.at.ZEROS, kernel.at.BASE, block.length)) return true
  }
  return false
}
