import { mkdir, stat } from 'node:fs/promises'
import { basename, dirname, extname } from 'node:path'
import { toWeightSyncError, WeightSyncError } from '../errors.js'
import { fileOf, filesOf, isByteFile, MAIN } from '../weights/tensors/file-names.js'
import type { Layout } from '../weights/tensors/layout.js'
import type { TensorSource } from '../weights/tensors/source.js'
import { parseStep } from './checkpoint.js'
import { checkCompanions } from './companions.js'
import { about, listNames, refusal, unsupported } from './refusals.js'
import { MANIFEST_FILE, manifestIn } from './tree/manifest.js'
import { type ReuseFile, writeByteFile, writeFolder, writeSafetensorsFile } from './write-safetensors.js'
import { writeSpfc } from './write-spfc.js'

export interface WriteOptions {
  /** SPFC needs one, and takes the file's name if there is none. */
  model?: string
  step?: bigint
  /** Kept as `metadata.epoch`. */
  epoch?: number
  metadata?: Record<string, string>
  /** Companion files by relative POSIX path. Only a folder can hold them. */
  files?: ReadonlyMap<string, Uint8Array>
  /** For a folder: the tensor bytes in one shard. The default is 5 GB. */
  maxShardBytes?: number
  /** For a `.spfc` file. The default is 1. */
  spfcVersion?: 1 | 2
  /** For a folder: is asked about each file of weights before that is written. */
  reuse?: ReuseFile
  /** For a folder: goes into the names of shards, so that an index leads only to those of its own version. */
  tag?: string
  signal?: AbortSignal
  onBytes?(done: number, total: number): void
}

async function targetOf(path: string, { tensors }: Layout): Promise<'folder' | 'bytes' | '.safetensors' | '.spfc'> {
  const stats = await stat(path).catch(() => undefined)
  if (stats?.isDirectory()) return 'folder'
  const extension = /[/\\]$/.test(path) ? '' : extname(path).toLowerCase()
  if (stats && !stats.isFile()) throw refusal('it is not a regular file or a folder.', 'bad_argument')
  if (extension === '.safetensors' || extension === '.spfc') return extension
  const lone = tensors.length === 1 && isByteFile(tensors[0].name) ? fileOf(tensors[0].name) : ''
  if (extension !== '' && extension === extname(lone).toLowerCase()) return 'bytes'
  // The dot in a name such as "qwen2.5-0.5b" starts no extension.
  if (!stats && !/^\.[a-z][a-z\d]*$/.test(extension)) return 'folder'
  throw unsupported('the name must end in .safetensors or .spfc, or be that of a folder (end it with a slash).')
}

function checkOptions({
  step,
  epoch,
  metadata = {},
  files = new Map(),
  maxShardBytes,
  spfcVersion,
}: WriteOptions): void {
  const demand = (holds: boolean, message: string): void => {
    if (!holds) throw new WeightSyncError('bad_argument', message)
  }
  const isText = (value: unknown): boolean => typeof value === 'string' && !/\p{Cs}/u.test(value)
  demand(step === undefined || parseStep(String(step)) !== undefined, 'A step is a whole number from 0 to 2^64 - 1.')
  demand(epoch === undefined || (Number.isFinite(epoch) && epoch >= 0), 'An epoch is a number from 0.')
  demand(Object.entries(metadata).flat().every(isText), 'Metadata maps text to text. Turn other values into strings.')
  demand(maxShardBytes === undefined || maxShardBytes >= 1, 'The size of a shard is a number of bytes from 1.')
  demand([undefined, 1, 2].includes(spfcVersion), 'The SPFC version is 1 or 2.')
  demand(
    files instanceof Map && [...files.values()].every((bytes) => bytes instanceof Uint8Array),
    'Companion files are a Map from each name to a Uint8Array.',
  )
  checkCompanions([...files].map(([name, bytes]) => [name, bytes.length]))
}

/** Obeys the signal and reports progress. Each writer reads each byte at most once. */
function watched(source: TensorSource, { signal, onBytes }: WriteOptions): TensorSource {
  let done = 0
  return {
    layout: source.layout,
    async read(name, offset, length) {
      signal?.throwIfAborted()
      const bytes = await source.read(name, offset, length)
      if (bytes.length !== length) throw new WeightSyncError('truncated', 'The weights ended before their last tensor.')
      done += length
      onBytes?.(done, source.layout.bytes)
      return bytes
    },
  }
}

/**
 * Writes safetensors, SPFC or a model folder, as the path's extension says. It reads the source once, in layout
 * order, and replaces nothing until all of it is on disk.
 */
export async function writeCheckpoint(
  path: string,
  source: TensorSource,
  options: WriteOptions = {},
): Promise<{ notes: string[] }> {
  if (typeof path !== 'string' || path === '') throw new WeightSyncError('bad_argument', 'Give a path to write to.')
  checkOptions(options)
  const { epoch, files } = options
  const facts = { ...options, metadata: { ...options.metadata, ...(epoch === undefined ? {} : { epoch: `${epoch}` }) } }
  const target = await about(path, () => targetOf(path, source.layout), 'write')
  const notes: string[] = []
  try {
    options.signal?.throwIfAborted()
    if (target === 'folder') {
      await writeFolder(path, watched(source, options), facts)
      return { notes }
    }
    await about(path, () => mkdir(dirname(path), { recursive: true }), 'write')
    if (target === 'bytes') await writeByteFile(path, watched(source, options))
    else if (target === '.spfc') {
      const labels = { ...facts, model: facts.model ?? basename(path, extname(path)) }
      notes.push(...(await writeSpfc(path, watched(source, options), labels, options.spfcVersion ?? 1)))
    } else {
      const metadata = { ...manifestIn(files)?.files[MAIN]?.metadata, ...facts.metadata }
      await writeSafetensorsFile(path, watched(source, options), { ...facts, metadata })
    }
  } catch (error) {
    throw toWeightSyncError(error)
  }
  const companions = [...(files?.keys() ?? [])].filter((name) => name !== MANIFEST_FILE)
  if (companions.length > 0) notes.push(`Left out ${listNames(companions)}; write to a folder to keep companion files.`)
  const others = [...filesOf(source.layout.tensors)].filter((file) => file !== MAIN)
  if (others.length > 0 && target !== 'bytes') {
    notes.push(`It holds ${listNames(others)} as tensors named PATH::NAME; write to a folder to have them as files.`)
  }
  return { notes }
}
