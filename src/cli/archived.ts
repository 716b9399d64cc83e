// What `log` and `export` share to read an archive.
import { tmpdir } from 'node:os'
import { Readable } from 'node:stream'
import { ByteReader } from '../daemon/control/byte-reader.js'
import { StreamSource } from '../daemon/control/stream-source.js'
import { factsOf, wholeRuns } from '../daemon/control/weights-body.js'
import { toWeightSyncError, WeightSyncError } from '../errors.js'
import type { ArchivedModel } from '../node/read-archive.js'
import { copyOf } from '../weights/memory/buffers.js'
import { absolutePath, type Context } from './context.js'
import { readJoin } from './run-settings.js'
import type { Downloaded } from './weights-input.js'

export interface ArchiveOptions {
  archive?: string
  mesh?: string
  join?: string
  joinFile?: string
  proxy?: string
}

export function requireNoArchiveFlags({ mesh, join, joinFile, proxy }: ArchiveOptions): void {
  if ((mesh ?? join ?? joinFile ?? proxy) === undefined) return
  throw new WeightSyncError('bad_argument', '--mesh, --join, --join-file and --proxy go with --archive here.')
}

export async function withArchived<T>(
  { out, signal }: Context,
  model: string,
  { archive = '', mesh, join, joinFile, proxy }: ArchiveOptions,
  use: (archived: ArchivedModel) => Promise<T>,
): Promise<T> {
  const trusted = mesh ?? (await readJoin({ join, joinFile }))
  if (trusted === undefined) {
    const message =
      'An archive is not trusted by itself. Give a ticket with --join-file, or the id of its mesh with --mesh.'
    throw new WeightSyncError('bad_argument', message)
  }
  const { withArchivedModel } = await import('../node/read-archive.js')
  const place = { archive: archive.includes(':/') ? archive : absolutePath(archive), trusted, proxy, signal }
  return withArchivedModel(place, model, (archived) => {
    out.note(...archived.faults.map(({ message }) => message))
    return use(archived)
  })
}

/** As `withVersion`. The last bytes are given only once all have proved to be the signed ones. */
export function withArchivedVersion<T>(
  context: Context,
  model: string,
  options: ArchiveOptions & { at?: string },
  use: (downloaded: Downloaded) => Promise<T>,
): Promise<T> {
  return withArchived(context, model, options, async ({ open }) => {
    const { version, source: blocks, files } = await open(options.at)
    const { layout } = blocks
    async function* chunks(): AsyncGenerator<Uint8Array> {
      try {
        for (const block of layout.blocks) yield copyOf(await blocks.readBlock(block))
        await blocks.finish()
      } catch (error) {
        reader.fail(toWeightSyncError(error))
        throw error
      }
    }
    // The archive's calls have deadlines of their own.
    const reader = new ByteReader(Readable.from(chunks()), 2 ** 30)
    const source = new StreamSource(reader, layout, wholeRuns(reader, layout.owners), { spillDir: tmpdir() })
    return use({ ...factsOf(version), version, source, files }).finally(() => source.close())
  })
}
