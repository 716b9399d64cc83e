import type { TensorSpec } from '../weights/tensors/layout.js'
import type { TensorSource } from '../weights/tensors/source.js'
import type { Manifest } from './tree/manifest.js'

/** Weights in a file or a folder, read from disk a range at a time. A read fails once a file has been rewritten. */
export interface Checkpoint extends TensorSource {
  /**
   * `safetensors`, `pytorch`, `pytorch-legacy`, `deepspeed`, `distributed`, `distributed-safetensors`,
   * `spfc1`, `spfc2`, or `bytes` if nothing is parsed.
   */
  format: string
  step?: bigint
  /** Also in `metadata.epoch`, which is how it travels. */
  epoch?: number
  metadata: Record<string, string>
  /** The id in an SPFC file, or the model that `writeCheckpoint` was told of. */
  model?: string
  /** A folder's companion files by relative POSIX path. Empty for a lone file. */
  files: Map<string, Uint8Array>
  manifest: Manifest
  /** A folder's files that do not travel. */
  leftOut: { path: string; reason: string }[]
  /** Sentences for the user, about what was chosen, changed or left out. */
  notes: string[]
  close(): Promise<void>
}

/** As `TensorSource.read`, for one tensor. */
export type ReadRange = (offset: number, length: number) => Promise<Uint8Array>

export interface StoredTensor extends TensorSpec {
  readonly read: ReadRange
  /** The file claims that this tensor repeats another's bytes, and that the two were tied. Not yet checked. */
  readonly copyOf?: string
  /** The file that an index names for it. */
  readonly shard?: string
  /** Where it begins in a larger tensor, along each axis, if torch.distributed.checkpoint wrote it. */
  readonly offsets?: readonly number[]
}

export const isSlice = ({ offsets }: StoredTensor): boolean => offsets?.some((offset) => offset > 0) ?? false

/** What the reader of one format finds, before prefixes are stripped and the layout is checked. */
export interface Contents extends Pick<Checkpoint, 'format' | 'step' | 'metadata' | 'model' | 'notes'> {
  tensors: StoredTensor[]
}

/** A step as text, or undefined unless it is a whole number that fits 64 bits. */
export function parseStep(text: string | undefined): bigint | undefined {
  return text !== undefined && /^\d{1,20}$/.test(text) && BigInt(text) < 2n ** 64n ? BigInt(text) : undefined
}
