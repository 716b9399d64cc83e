import { toWeightSyncError, WeightSyncError } from '../errors.js'
import { castSource, parseCastDType } from '../weights/tensors/cast.js'
import { readTensors, sourceOfTensors, type TensorsInput, type TypedTensors } from '../weights/tensors/tensors.js'
import type { Checkpoint } from './checkpoint.js'
import { type OpenOptions, openCheckpoint } from './open.js'
import { castConfigs } from './tree/config-dtype.js'
import { withManifest } from './tree/manifest.js'
import { type WriteOptions, writeCheckpoint } from './write.js'

/** In bytes of tensor data. */
export interface FileProgress {
  phase: 'read' | 'write'
  done: number
  total: number
}

export interface LoadOptions extends OpenOptions {
  /** Casts float tensors, rounding as PyTorch does. */
  dtype?: 'BF16' | 'F16' | 'F32' | 'bf16' | 'f16' | 'f32'
  /** Names of tensors that `dtype` leaves as they are. `*` matches any run of characters. */
  keepDtype?: readonly string[]
  onProgress?(progress: FileProgress): void
}

export interface LoadedWeights extends Pick<Checkpoint, 'epoch' | 'metadata' | 'model' | 'files' | 'format' | 'notes'> {
  tensors: TypedTensors
  /** A bigint only where a number cannot hold it. */
  step?: number | bigint
}

export interface SaveOptions extends Omit<WriteOptions, 'step' | 'onBytes' | 'reuse' | 'tag'> {
  step?: number | bigint
  onProgress?(progress: FileProgress): void
}

/** Reads a safetensors, PyTorch, DeepSpeed or SPFC checkpoint, a file or a folder, into memory. It runs no code from it. */
export async function loadWeights(path: string, options: LoadOptions = {}): Promise<LoadedWeights> {
  const dtype = parseCastDType(options.dtype)
  const checkpoint = await openCheckpoint(path, options)
  try {
    const tensors = await readTensors(dtype ? castSource(checkpoint, dtype, options.keepDtype) : checkpoint, {
      signal: options.signal,
      onBytes: (done, total) => options.onProgress?.({ phase: 'read', done, total }),
    })
    const { step, epoch, metadata, model, format, notes, manifest } = checkpoint
    // `saveWeights` makes shards by size.
    const unsharded = Object.entries(manifest.files).map(([file, { shards, ...facts }]) => [file, facts])
    const companions = dtype ? castConfigs(checkpoint.files, dtype) : checkpoint.files
    const files = withManifest(companions, { files: Object.fromEntries(unsharded), included: manifest.included })
    const small = step !== undefined && step <= Number.MAX_SAFE_INTEGER
    return { tensors, step: small ? Number(step) : step, epoch, metadata, model, files, format, notes }
  } catch (error) {
    throw toWeightSyncError(error)
  } finally {
    await checkpoint.close()
  }
}

/** Writes a `.safetensors` file, a `.spfc` file or a model folder. A failure leaves what was there before. */
export async function saveWeights(
  path: string,
  tensors: TensorsInput,
  options: SaveOptions = {},
): Promise<{ notes: string[] }> {
  const { step } = options
  if (typeof step === 'number' && !Number.isSafeInteger(step)) {
    throw new WeightSyncError('bad_argument', 'A step is a whole number; give one past 2^53 as a bigint.')
  }
  return writeCheckpoint(path, sourceOfTensors(tensors), {
    ...options,
    step: typeof step === 'number' ? BigInt(step) : step,
    onBytes: (done, total) => options.onProgress?.({ phase: 'write', done, total }),
  })
}
