import type { ReadRange } from '../checkpoint.js'
import type { PyValue } from './python-values.js'

/** A run of bytes that one or more tensors look into. */
export interface Storage {
  readonly bytes: number
  /** Then a read of any part of it inflates all of it. */
  readonly deflated?: boolean
  /** Gives only bytes that have passed the file's checksum, if it has one. */
  readonly read: ReadRange
  /** For a caller that reads all of it. Read in order it takes one pass, and a bad checksum fails only the last read. */
  readonly stream: ReadRange
}

/** A file from torch.save, in either of its containers. */
export interface TorchFile {
  readonly format: 'pytorch' | 'pytorch-legacy'
  readonly root: PyValue
  readonly notes: string[]
  storage(key: string): Storage | undefined
}
