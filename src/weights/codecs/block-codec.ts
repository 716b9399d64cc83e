// A block's change as bytes, and back. docs/codecs.md defines the formats, and the kernel does the work.
import { WeightSyncError } from '../../errors.js'
import { checkBlockLength, getKernel } from '../kernel/kernel.js'
import { type DType, unitBytes } from '../tensors/dtypes.js'
import { BLOCK_BYTES } from '../tensors/layout.js'
import { exponentField, NON_FINITE_BITS } from './float-bits.js'
import { decodeMeanOfSteps, MEAN_OF_STEPS } from './top-k.js'
import { hashBlock } from './xxh3.js'

export const UNCHANGED = 0
export const RAW = 1
const SPARSE = 2
const DENSE = 3

// Shares of a block's units. Sparse is tried up to the second, and dense above the first; both only in between,
// where either can win.
const FEW = 1 / 8
const MOST = 3 / 4

/** The changed units of a block, or of a run of blocks. */
export interface BlockPatch {
  /** Ascending, in units within the block. */
  indices: Uint32Array
  /** The new units, packed. `byteOffset` is a multiple of 8. */
  values: Uint8Array
}

/** What becomes of a block: a patch, its new bytes, or nothing. */
export type BlockChange = BlockPatch | Uint8Array | 'unchanged'

export interface EncodedBlock {
  codec: number
  /** Never longer than the block. In memory of their own, except that for `RAW` they are `next` itself. */
  bytes: Uint8Array
  /** In units. */
  changed: number
  baseHash: bigint
  hash: bigint
  /** Present when some units changed, but at most an eighth. */
  patch?: BlockPatch
  /** For display: the sum of the squares of the finite differences for F16, BF16, F32 and F64, and otherwise 0. */
  movement: number
  /** Whether a changed element is now NaN or infinite. */
  nonFinite: boolean
}

export interface DecodedBlock {
  /** Read-only, and valid only until the next block is decoded. It may be `base` or `bytes` itself. */
  result: Uint8Array
  hash: bigint
  /** Present when a sparse block changes at most an eighth of the units. */
  patch?: BlockPatch
}

function patchInKernel(unit: number, changed: number): BlockPatch {
  const kernel = getKernel()
  const values = kernel.view(kernel.at.NEW_VALUES, changed * unit)
  return { indices: new Uint32Array(values.buffer, kernel.at.INDICES, changed), values }
}

function withOwnPatch<T extends { patch?: BlockPatch }>(block: T): T {
  const { patch } = block
  return patch ? { ...block, patch: { indices: patch.indices.slice(), values: patch.values.slice() } } : block
}

function movementOf(dtype: DType, before: number, after: number, bytes: number): number {
  if (dtype !== 'F16' && dtype !== 'BF16' && dtype !== 'F32' && dtype !== 'F64') return 0
  return getKernel().run[`movement${dtype}`](before, after, bytes)
}

function becameNonFinite(dtype: DType, before: number, after: number, bytes: number): boolean {
  const bits = NON_FINITE_BITS[dtype]
  return !!bits && getKernel().run.becameNonFinite(unitBytes(dtype), before, after, bytes, bits.mask, bits.pattern) > 0
}

/** Codes the loaded blocks in the formats that suit their share of changes, and keeps the shortest. */
function shortest(dtype: DType, next: Uint8Array, changed: number): Pick<EncodedBlock, 'codec' | 'bytes'> {
  const kernel = getKernel()
  const unit = unitBytes(dtype)
  const units = next.length / unit
  const { shift, mask } = exponentField(dtype)
  const sparse = changed <= units * MOST ? kernel.run.writeSparse(unit, units, changed, shift, mask) : next.length
  const dense = changed > units * FEW ? kernel.run.writeDense(unit, units, shift, mask) : next.length
  if (Math.min(sparse, dense) >= next.length) return { codec: RAW, bytes: next }
  if (sparse < dense) return { codec: SPARSE, bytes: kernel.view(kernel.at.CODED, sparse) }
  return { codec: DENSE, bytes: kernel.view(kernel.at.CODED_DENSE, dense) }
}

export function encodeBlock(dtype: DType, base: Uint8Array, next: Uint8Array): EncodedBlock {
  const encoded = withOwnPatch(encodeBlockBriefly(dtype, base, next))
  return encoded.codec === RAW ? encoded : { ...encoded, bytes: encoded.bytes.slice() }
}

/** As `encodeBlock`, but its `bytes` and `patch` are valid only until the kernel is next used. */
export function encodeBlockBriefly(dtype: DType, base: Uint8Array, next: Uint8Array): EncodedBlock {
  const unit = unitBytes(dtype)
  checkBlockLength(base.length, unit)
  if (next.length !== base.length) {
    throw new WeightSyncError('bad_argument', `A block of ${base.length} bytes cannot become one of ${next.length}.`)
  }
  const kernel = getKernel()
  const { at, run } = kernel
  const units = base.length / unit
  kernel.load(at.BASE, base)
  const baseHash = kernel.hash(at.BASE, base.length)
  kernel.load(at.NEXT, next)
  const changed = run.compareUnits(unit, units)
  if (changed === 0) {
    const bytes = new Uint8Array(0)
    return { codec: UNCHANGED, bytes, changed, baseHash, hash: baseHash, movement: 0, nonFinite: false }
  }

  const hash = kernel.hash(at.NEXT, next.length)
  const listed = changed <= units * MOST
  if (listed) run.gatherChanges(unit, units)
  const [before, after, length] = listed
    ? [at.OLD_VALUES, at.NEW_VALUES, changed * unit]
    : [at.BASE, at.NEXT, base.length]
  const movement = movementOf(dtype, before, after, length)
  const nonFinite = becameNonFinite(dtype, before, after, length)
  const { codec, bytes } = shortest(dtype, next, changed)
  const encoded: EncodedBlock = { codec, bytes, changed, baseHash, hash, movement, nonFinite }
  if (changed <= units * FEW) encoded.patch = patchInKernel(unit, changed)
  return encoded
}

function malformed(format: string, bytes: Uint8Array, base: Uint8Array): WeightSyncError {
  return new WeightSyncError(
    'malformed',
    `${bytes.length} bytes are not a valid ${format} change to a block of ${base.length} bytes. ` +
      'The delta is damaged or was made for other weights; make it again from this base.',
  )
}

/** Never writes to `base`. Success means only that `bytes` were well formed: the caller checks `hash`. */
export function decodeBlock(dtype: DType, base: Uint8Array, codec: number, bytes: Uint8Array): DecodedBlock {
  return withOwnPatch(decodeBlockBriefly(dtype, base, codec, bytes))
}

/** As `decodeBlock`, but its `patch` is valid only until the kernel is next used. */
export function decodeBlockBriefly(dtype: DType, base: Uint8Array, codec: number, bytes: Uint8Array): DecodedBlock {
  const unit = unitBytes(dtype)
  checkBlockLength(base.length, unit)
  if (codec === UNCHANGED || codec === RAW) {
    if (bytes.length !== (codec === RAW ? base.length : 0))
      throw malformed(codec === RAW ? 'raw' : 'empty', bytes, base)
    const result = codec === RAW ? bytes : base
    return { result, hash: hashBlock(result) }
  }
  if (codec === MEAN_OF_STEPS) {
    const result = decodeMeanOfSteps(dtype, base, bytes)
    return { result, hash: hashBlock(result) }
  }
  if (codec !== SPARSE && codec !== DENSE) {
    throw new WeightSyncError(
      'unsupported_version',
      `A block uses codec ${codec}, which this release does not know. Upgrade weightsync.`,
    )
  }
  const format = codec === SPARSE ? 'sparse' : 'dense'
  if (bytes.length === 0 || bytes.length > base.length) throw malformed(format, bytes, base)

  const kernel = getKernel()
  const { at, run } = kernel
  const units = base.length / unit
  const { shift, mask } = exponentField(dtype)
  kernel.load(at.CODED, bytes)
  kernel.load(at.RESULT, base)
  const outcome = (codec === SPARSE ? run.readSparse : run.readDense)(unit, units, bytes.length, shift, mask)
  if (outcome === 0) throw malformed(format, bytes, base)
  const decoded: DecodedBlock = {
    result: kernel.view(at.RESULT, base.length),
    hash: kernel.hash(at.RESULT, base.length),
  }
  if (codec === SPARSE && outcome <= units * FEW) decoded.patch = patchInKernel(unit, outcome)
  return decoded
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
