import { WeightSyncError } from '../../errors.js'
import { copyInto } from '../memory/buffers.js'
import { BLOCK_BYTES } from '../tensors/layout.js'
import { KERNEL_BASE64 } from './wasm.generated.js'

// Node's type definitions leave WebAssembly to the DOM's.
declare const WebAssembly: {
  Module: new (bytes: Uint8Array) => object
  Instance: new (module: object) => { exports: Exports }
}

const BUFFERS = [
  'BASE',
  'NEXT',
  'RESULT',
  'CODED',
  'CODED_DENSE',
  'INDICES',
  'OLD_VALUES',
  'NEW_VALUES',
  'ZEROS',
] as const

type BufferName = (typeof BUFFERS)[number]

/** Takes two addresses and a length in bytes. */
type Movement = (before: number, after: number, bytes: number) => number

/**
 * assembly/memory.ts describes the buffers. `unit` is a unit's bytes, `shift` and `mask` pick its exponent, and
 * `length` counts coded bytes. Truth is 0 or 1, and sums and hashes are signed.
 */
interface Functions {
  makeKeys(): void
  sumOf(at: number, bytes: number): bigint
  xxh3(at: number, bytes: number): bigint
  /** Counts the units that differ between BASE and NEXT. */
  compareUnits(unit: number, units: number): number
  /** After `compareUnits`: fills INDICES, OLD_VALUES and NEW_VALUES. */
  gatherChanges(unit: number, units: number): void
  /** Fills OLD_VALUES from BASE, for the first `count` of INDICES. */
  pickOlds(unit: number, count: number): void
  /** Drops from those three lists the units that keep their value, and counts the rest. */
  keepChanges(unit: number, count: number): number
  /** What the listed changes add to their block's sum. */
  sumChanges(unit: number, count: number): bigint
  /** Codes the listed changes into CODED, and returns the length. */
  writeSteps(unit: number, count: number): number
  /** Fills INDICES from CODED, and NEW_VALUES with the steps times `sign`. Counts them: none means damage. */
  readSteps(unit: number, units: number, length: number, sign: number): number
  /** Adds those steps to RESULT. */
  stepResult(unit: number, count: number): void
  /** Adds OLD_VALUES to them. */
  stepValues(unit: number, count: number): void
  /** Adds them to those of earlier calls. */
  addToTally(unit: number, units: number, count: number, isFirst: boolean): void
  /** As `readSteps`, for all that were added. They may come to nothing. */
  readTally(unit: number, units: number): number
  /** Codes BASE and NEXT into CODED_DENSE, and returns the length. */
  writeDense(unit: number, units: number, shift: number, mask: number): number
  /** Patches RESULT from CODED, and tells whether that was well formed. */
  readDense(unit: number, units: number, length: number, shift: number, mask: number, sign: number): number
  /** The same, for the sparse codec of format 1. */
  readSparse(unit: number, units: number, length: number, shift: number, mask: number): number
  xorInto(target: number, source: number, bytes: number): void
  /** Codes BASE into CODED, and returns the length. */
  encodeSegment(bytes: number): number
  /** Decodes CODED into BASE, and tells whether it was well formed. */
  decodeSegment(length: number, bytes: number): number
  /** Whether a unit that differs from `before` has a number whose bits under `mask` are `pattern`. */
  becameNonFinite(unit: number, before: number, after: number, bytes: number, mask: bigint, pattern: bigint): number
  movementF16: Movement
  movementBF16: Movement
  movementF32: Movement
  movementF64: Movement
}

type Exports = Functions & Record<BufferName, { value: number }> & { memory: { buffer: ArrayBuffer } }

/** The WebAssembly kernel. Its memory never grows, so views of it stay attached. */
class Kernel {
  readonly run: Functions
  /** Where each buffer starts. */
  readonly at: Record<BufferName, number>
  readonly indices: Uint32Array
  readonly #heap: Buffer<ArrayBuffer>

  constructor() {
    const { exports } = new WebAssembly.Instance(new WebAssembly.Module(Buffer.from(KERNEL_BASE64, 'base64')))
    this.run = exports
    exports.makeKeys()
    this.at = Object.fromEntries(BUFFERS.map((name) => [name, exports[name].value])) as Kernel['at']
    this.#heap = Buffer.from(exports.memory.buffer)
    this.indices = new Uint32Array(this.#heap.buffer, this.at.INDICES, BLOCK_BYTES)
  }

  /** Copies bytes in, and pads them with zeros to a multiple of 512. */
  load(to: number, bytes: Uint8Array): void {
    const end = to + bytes.length
    if (bytes.buffer !== this.#heap.buffer || bytes.byteOffset !== to) copyInto(this.view(to, bytes.length), bytes)
    this.#heap.fill(0, end, end + (-bytes.length & 511))
  }

  view(at: number, length: number): Uint8Array<ArrayBuffer> {
    return new Uint8Array(this.#heap.buffer, at, length)
  }
}

let instance: Kernel | undefined

/** One a thread, made on first use. No call leaves state in it that a later one needs. */
export function getKernel(): Kernel {
  instance ??= new Kernel()
  return instance
}

/** The kernel trusts its lengths, so callers check them here first. */
export function checkBlockLength(bytes: number, unit = 1): void {
  if (bytes > BLOCK_BYTES || bytes % unit !== 0) {
    throw new WeightSyncError(
      'bad_argument',
      `${bytes} bytes are not a block. Pass whole ${unit}-byte units, and at most ${BLOCK_BYTES} bytes.`,
    )
  }
}
