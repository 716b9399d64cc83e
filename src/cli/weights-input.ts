// The weights that a command is given: a checkpoint on disk, or a version from the daemon.
import { tmpdir } from 'node:os'
import type { Checkpoint } from '../checkpoints/checkpoint.js'
import { openCheckpoint } from '../checkpoints/open.js'
import { listNames } from '../checkpoints/refusals.js'
import { castConfigs } from '../checkpoints/tree/config-dtype.js'
import type { Patterns } from '../checkpoints/tree/list.js'
import { ByteReader } from '../daemon/control/byte-reader.js'
import type { StreamSource } from '../daemon/control/stream-source.js'
import { type BodyFacts, decodeWeights, encodeWeights } from '../daemon/control/weights-body.js'
import type { Body } from '../daemon/control/write-chunks.js'
import { WeightSyncError } from '../errors.js'
import type { Progress, Version } from '../node/api.js'
import { type CastDType, castSource } from '../weights/tensors/cast.js'
import { fileOf, isByteFile } from '../weights/tensors/file-names.js'
import type { TensorSpec } from '../weights/tensors/layout.js'
import type { TensorSource } from '../weights/tensors/source.js'
import { download, modelPath } from './client.js'
import type { Context } from './context.js'

export interface ReadingOptions extends Patterns {
  key?: string
  keepPrefixes?: boolean
  dtype?: CastDType
  keepDtype?: string[]
  partial?: boolean
  isLocal?: boolean
  weightsOnly?: boolean
}

/** Opens a checkpoint, cast as the options say, for as long as `use` runs. */
export async function withCheckpoint<T>(
  { signal }: Context,
  path: string,
  options: ReadingOptions & { head?: readonly TensorSpec[]; bytes?: boolean },
  use: (checkpoint: Checkpoint) => Promise<T>,
): Promise<T> {
  const { bytes = true, dtype, keepDtype } = options
  if (keepDtype && !dtype) throw new WeightSyncError('bad_argument', '--keep-dtype needs --dtype.')
  const checkpoint = await openCheckpoint(path, { ...options, bytes, signal })
  try {
    if (!dtype) return await use(checkpoint)
    const uncast = checkpoint.layout.tensors.flatMap(({ name }) => (isByteFile(name) ? fileOf(name) : []))
    if (uncast.length > 0) checkpoint.notes.push(`Did not cast ${listNames(uncast)}, which is not parsed.`)
    return await use({
      ...checkpoint,
      ...castSource(checkpoint, dtype, keepDtype),
      files: castConfigs(checkpoint.files, dtype),
    })
  } finally {
    await checkpoint.close()
  }
}

export type Downloaded = BodyFacts & { source: StreamSource; version: Version }

/** Streams a version from the daemon, for as long as `use` runs. */
export function withVersion<T>(
  context: Context,
  model: string,
  query: { at?: string; files?: boolean },
  use: (downloaded: Downloaded) => Promise<T>,
): Promise<T> {
  return download(context, modelPath(model, 'weights'), { ...query, tree: true }, async (response) => {
    const length = Number(response.headers['content-length'])
    const downloaded = await decodeWeights(new ByteReader(response), { length, spillDir: tmpdir() })
    try {
      return await use(downloaded as Downloaded)
    } finally {
      await downloaded.source.close()
    }
  })
}

/** The bar follows the file as it is read, and then whatever the daemon does next. */
export function uploadOf(
  { out }: Context,
  source: TensorSource,
  facts: BodyFacts,
): { body: Body; onProgress(progress: Progress): void } {
  const total = source.layout.bytes
  let done = 0
  const read: TensorSource['read'] = (name, offset, length) => {
    done += length
    out.progress({ phase: 'read', done, total })
    return source.read(name, offset, length)
  }
  return {
    body: encodeWeights(source.layout.tensors, read, facts),
    onProgress: (progress) => {
      if (done === total || progress.phase === 'wait') out.progress(progress)
    },
  }
}
