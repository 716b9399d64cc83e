// The weights that a command is given: a checkpoint on disk, or a version from the daemon.
import { tmpdir } from 'node:os'
import type { Checkpoint } from '../checkpoints/checkpoint.js'
import { openCheckpoint } from '../checkpoints/open.js'
import { ByteReader } from '../daemon/control/byte-reader.js'
import type { StreamSource } from '../daemon/control/stream-source.js'
import { type BodyFacts, decodeWeights, encodeWeights } from '../daemon/control/weights-body.js'
import type { Body } from '../daemon/control/write-chunks.js'
import { hasCode } from '../errors.js'
import type { Progress, Version } from '../node/api.js'
import { type CastDType, castSource } from '../weights/cast.js'
import { nameByPosition } from '../weights/fit.js'
import type { TensorSpec } from '../weights/layout.js'
import type { TensorSource } from '../weights/source.js'
import { call, download, modelPath } from './client.js'
import type { Context } from './context.js'

export interface ReadingOptions {
  key?: string
  keepPrefixes?: boolean
  dtype?: CastDType
}

/** Opens a checkpoint, cast as the options say, for as long as `use` runs. */
export async function withCheckpoint<T>(
  { signal }: Context,
  path: string,
  { key, keepPrefixes, dtype }: ReadingOptions,
  use: (checkpoint: Checkpoint) => Promise<T>,
): Promise<T> {
  const checkpoint = await openCheckpoint(path, { key, keepPrefixes, signal })
  try {
    const cast = dtype && castSource(checkpoint, dtype)
    return await use(
      cast ? { ...checkpoint, layout: cast.layout, read: (...range) => cast.read(...range) } : checkpoint,
    )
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
  return download(context, modelPath(model, 'weights'), query, async (response) => {
    const length = Number(response.headers['content-length'])
    const downloaded = await decodeWeights(new ByteReader(response), { length, spillDir: tmpdir() })
    try {
      return await use(downloaded as Downloaded)
    } finally {
      await downloaded.source.close()
    }
  })
}

/** The checkpoint under the names of the model's head, if it has none of its own. */
export async function namedForModel(context: Context, model: string, checkpoint: Checkpoint): Promise<TensorSource> {
  if (checkpoint.format !== 'spfc1') return checkpoint
  const head = await call<{ tensors: TensorSpec[] }>(context, `GET ${modelPath(model, 'layout')}`).catch((error) => {
    if (!hasCode(error, 'not_found')) throw error
  })
  return head ? nameByPosition(checkpoint, head.tensors) : checkpoint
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
