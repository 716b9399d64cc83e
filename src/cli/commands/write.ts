// The commands that write a checkpoint.
import { parse } from 'node:path'
import { withManifest } from '../../checkpoints/tree/manifest.js'
import { type WriteOptions, writeCheckpoint } from '../../checkpoints/write.js'
import { formatBytes, quote } from '../../errors.js'
import { nameVersion } from '../../node/sinks/sink.js'
import type { TensorSource } from '../../weights/tensors/source.js'
import { type ArchiveOptions, requireNoArchiveFlags, withArchivedVersion } from '../archived.js'
import type { Context } from '../context.js'
import { count } from '../format.js'
import { type Downloaded, type ReadingOptions, withCheckpoint, withVersion } from '../weights-input.js'

interface WritingOptions {
  maxShardSize?: number
  spfcVersion?: 1 | 2
}

const isSpfc = (path: string): boolean => /\.spfc$/i.test(path)

/** Returns the notes, and a summary of what it wrote. */
async function write(
  { out, signal }: Context,
  path: string,
  source: TensorSource,
  { model, step, metadata, files }: WriteOptions,
  { maxShardSize, spfcVersion }: WritingOptions,
): Promise<{ notes: string[]; summary: string }> {
  const onBytes = (done: number, total: number): void => out.progress({ phase: 'write', done, total })
  const options = { model, step, metadata, files, maxShardBytes: maxShardSize, spfcVersion, signal, onBytes }
  const { notes } = await writeCheckpoint(path, source, options)
  out.note(...notes)
  const { tensors, bytes } = source.layout
  return { notes, summary: `${quote(path)}: ${count(tensors.length, 'tensor')}, ${formatBytes(bytes)}` }
}

export function exportVersion(
  context: Context,
  model: string,
  path: string,
  options: WritingOptions & ArchiveOptions & { at?: string },
): Promise<void> {
  const use = async ({ source, version, ...facts }: Downloaded): Promise<void> => {
    // SPFC 1 has no ties, so it reads an owner again for each name.
    for (const { tiedTo } of isSpfc(path) ? source.layout.tensors : []) if (tiedTo !== undefined) source.keep(tiedTo)
    const { notes, summary } = await write(context, path, source, facts, options)
    context.out.result({ ...version, path, notes }, `Wrote ${quote(model)} ${nameVersion(version)} to ${summary}.`)
  }
  if (options.archive) return withArchivedVersion(context, model, options, use)
  requireNoArchiveFlags(options)
  return withVersion(context, model, { at: options.at, files: true }, use)
}

export function convert(
  context: Context,
  input: string,
  path: string,
  options: ReadingOptions & WritingOptions & { model?: string; step?: bigint },
): Promise<void> {
  return withCheckpoint(context, input, options, async (checkpoint) => {
    context.out.note(...checkpoint.notes)
    const model = options.model ?? checkpoint.model ?? (isSpfc(path) ? parse(path).name : undefined)
    const files = withManifest(checkpoint.files, { files: checkpoint.manifest.files })
    const facts = { ...checkpoint, files, model, step: options.step ?? checkpoint.step }
    const { notes, summary } = await write(context, path, checkpoint, facts, options)
    const { tensors, bytes } = checkpoint.layout
    const result = { path, model, tensors: tensors.length, bytes, notes: [...checkpoint.notes, ...notes] }
    context.out.result(result, `Wrote ${summary}${isSpfc(path) ? `, as model ${quote(model as string)}` : ''}.`)
  })
}
