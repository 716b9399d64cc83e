// What both forms of a distributed checkpoint come down to.
import type { DType } from '../../weights/tensors/dtypes.js'
import type { ReadRange } from '../checkpoint.js'

/** A part of a tensor: where it begins along each axis, and how far it goes. */
export interface Box {
  readonly offsets: readonly number[]
  readonly sizes: readonly number[]
}

/** One rank's part of a tensor. */
export interface Chunk extends Box {
  /** The name of the file that holds it. */
  readonly file: string
  /** Its own bytes, row-major. They are cheapest to read in order. */
  open(): Promise<ReadRange>
}

/** As PyTorch counts: an element of 4-bit floats is a pair. */
export interface TensorType {
  readonly dtype: DType
  readonly elementBytes: number
  readonly shape: readonly number[]
}

/** One value of the state dict that was saved. */
export interface SavedValue {
  /** The keys that lead to it, joined by dots. */
  readonly name: string
  /** Those keys, where the checkpoint records them. */
  readonly keys?: readonly string[]
  /** Undefined if it is no tensor. `fault` completes a sentence that begins with its name. */
  readonly type?: TensorType | { readonly fault: string }
}

export interface SavedState {
  readonly format: string
  readonly values: readonly SavedValue[]
  /** The size of what describes them. */
  readonly describedBytes: number
  /** The chunks of a tensor that are not empty, each once. Throws if a file that they need is missing or cut short. */
  chunksOf(name: string, type: TensorType): Promise<Chunk[]>
  /** A value as text, if it is one number. */
  counterOf(name: string): Promise<string | undefined>
  /** Call it after the chunks have been asked for. */
  notes(): string[]
}
