// An upload that says only what differs from a version. docs/control-api.md has the format.
import { quote, WeightSyncError } from '../../errors.js'
import { widenToF32 } from '../../weights/tensors/cast.js'
import { DTYPES, unitBytes } from '../../weights/tensors/dtypes.js'
import { formatShape, type Layout, sameShape, type TensorSpec, tensorBytes } from '../../weights/tensors/layout.js'
import type { TensorSource } from '../../weights/tensors/source.js'
import { bytesOf } from '../../weights/tensors/tensors.js'
import type { TensorBytes } from './stream-source.js'

export const MAX_RUN_BYTES = 8 * 2 ** 20
/** In place of a count: the run's bytes follow as they are. */
export const WHOLE_RUN = 0xffff_ffff

/** Turns runs into the bytes that a whole upload would have had. It holds one run at a time. */
export class PatchReader implements TensorBytes {
  readonly #runs: TensorBytes
  readonly #base: TensorSource
  /** Those that have bytes, in the order of the upload. */
  readonly #tensors: TensorSpec[]
  readonly #header = new Uint32Array(2)
  #at = 0
  /** Where the next run begins, within the tensor at `#at`. */
  #offset = 0
  #wholeLeft = 0
  #patchedLeft: Uint8Array = new Uint8Array(0)
  #patched = new Uint8Array(0)
  #indices = new Uint32Array(0)
  #values = new Uint8Array(0)

  constructor(runs: TensorBytes, layout: Layout, starts: ReadonlyMap<string, number>, base: TensorSource) {
    const startOf = ({ name }: TensorSpec): number => starts.get(name) as number
    this.#runs = runs
    this.#base = base
    this.#tensors = layout.owners.filter((spec) => tensorBytes(spec) > 0).sort((a, b) => startOf(a) - startOf(b))
  }

  async fill(target: Uint8Array): Promise<number> {
    let done = 0
    while (done < target.length) {
      const rest = target.subarray(done)
      if (this.#wholeLeft > 0) {
        const count = Math.min(rest.length, this.#wholeLeft)
        await this.#take(rest.subarray(0, count))
        this.#wholeLeft -= count
        done += count
      } else if (this.#patchedLeft.length > 0) {
        const part = this.#patchedLeft.subarray(0, rest.length)
        rest.set(part)
        this.#patchedLeft = this.#patchedLeft.subarray(part.length)
        done += part.length
      } else if (!(await this.#beginRun())) break
    }
    return done
  }

  /** False at the end. */
  async #beginRun(): Promise<boolean> {
    if (this.#at === this.#tensors.length) {
      if ((await this.#runs.fill(new Uint8Array(1))) === 0) return false
      throw new WeightSyncError('malformed', 'The body goes on after the last run of its last tensor. End it there.')
    }
    const spec = this.#tensors[this.#at]
    const offset = this.#offset
    await this.#take(bytesOf(this.#header))
    const [length, count] = this.#header
    const left = tensorBytes(spec) - offset
    if (length === 0 || length > Math.min(left, MAX_RUN_BYTES) || length % unitBytes(spec.dtype) > 0) {
      throw badRun(spec, `covers ${length} bytes. Cover whole elements, at most 8 MiB and the ${left} that are left`)
    }
    if (count === WHOLE_RUN) this.#wholeLeft = length
    else this.#patchedLeft = await this.#patch(spec, offset, length, count)
    this.#offset = length === left ? 0 : offset + length
    if (length === left) this.#at++
    return true
  }

  async #patch(spec: TensorSpec, offset: number, length: number, count: number): Promise<Uint8Array> {
    const { name, dtype, shape } = spec
    const unit = unitBytes(dtype)
    const held = this.#base.layout.get(name)
    // A learner's f32 values are changes to a narrower model's.
    const widens = dtype === 'F32' && (held?.dtype === 'BF16' || held?.dtype === 'F16')
    if (!held || (held.dtype !== dtype && !widens) || !sameShape(held.shape, shape)) {
      const message = `The version that the changes are against has no tensor ${quote(name)} of ${dtype} ${formatShape(shape)}.`
      throw new WeightSyncError('layout_mismatch', `${message} Send that tensor in whole runs.`)
    }
    if (count > 0 && DTYPES[dtype].bits < 8) throw badRun(spec, `has indices, but ${dtype} cannot. Send it whole`)
    if (count > length / unit) throw badRun(spec, `changes ${count} of ${length / unit} elements. Count each once`)
    if (this.#patched.length < length) this.#patched = new Uint8Array(length)
    if (this.#indices.length < count) this.#indices = new Uint32Array(count)
    if (this.#values.length < count * unit) this.#values = new Uint8Array(count * unit)
    const [patched, indices, values] = [this.#patched.subarray(0, length), this.#indices, this.#values]
    await this.#take(bytesOf(indices, 0, 4 * count))
    await this.#take(values.subarray(0, count * unit))
    if (widens)
      widenToF32(
        held.dtype,
        await this.#base.read(name, offset / 2, length / 2),
        new Float32Array(patched.buffer, 0, length / 4),
      )
    else patched.set(await this.#base.read(name, offset, length))
    for (let at = 0; at < count; at++) {
      const start = indices[at] * unit
      if (start >= length || (at > 0 && indices[at] <= indices[at - 1])) {
        throw badRun(spec, `has the index ${indices[at]}. Make its indices ascend, and stay below ${length / unit}`)
      }
      for (let byte = 0; byte < unit; byte++) patched[start + byte] = values[at * unit + byte]
    }
    return patched
  }

  async #take(target: Uint8Array): Promise<void> {
    if ((await this.#runs.fill(target)) === target.length) return
    throw new WeightSyncError('truncated', 'The body ends before its runs have covered every tensor. Send it whole.')
  }
}

function badRun({ name }: TensorSpec, fault: string): WeightSyncError {
  return new WeightSyncError('malformed', `A run of tensor ${quote(name)} ${fault}.`)
}
