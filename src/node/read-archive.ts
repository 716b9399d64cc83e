// A model in an archive, read with no node.
import './libp2p/node20.js'
import { printable, quote, WeightSyncError } from '../errors.js'
import type { CheckedSource } from '../history/content/checks.js'
import type { PieceReader } from '../history/content/payload.js'
import { streamRoute } from '../history/content/replay.js'
import { Authority } from '../history/records/authority.js'
import { nameOf, type PieceRef, type VersionRecord } from '../history/records/model-records.js'
import { idOf } from '../history/records/record.js'
import { parseSelector } from '../history/store/branch.js'
import { MemoryLedger, MemoryPool } from '../weights/memory/ledger.js'
import type { LogEntry, Version } from './api.js'
import { wrongMeshIn } from './archive/archive.js'
import { openBucket } from './archive/buckets/open.js'
import { Catalogue } from './archive/catalogue.js'
import { Objects } from './archive/objects.js'
import { placeOf, Shelf } from './archive/shelf.js'
import { channelsOf } from './channels/controls.js'
import { parsePeer } from './members/addresses.js'
import { Channels } from './members/channels.js'
import { Deletions } from './members/deletions.js'
import { Noticeboard } from './members/noticeboard.js'
import { looksLikeTicket, parseTicket } from './members/tickets.js'
import { logEntryOf } from './model/past-versions.js'
import { toVersion } from './replica/public-version.js'
import { systemEnv as clock } from './runtime/system-env.js'
import { sharedController, withSignals } from './runtime/waiting.js'

const READ_AHEAD = 16

export interface ArchivedModel {
  /** What had to be passed over, for being missing, damaged or cut off. */
  faults: WeightSyncError[]
  log(): LogEntry[]
  /** A `seq`, the start of an id or a channel; by default the head. Call the source's `finish` after its last block. */
  open(at?: string): Promise<{ version: Version; source: CheckedSource; files: Map<string, Uint8Array> }>
}

/** Reads so many of these ahead, as they are asked for in order. */
function readingAhead(read: PieceReader, order: readonly PieceRef[]): PieceReader {
  const begun = new Map<number, Promise<Uint8Array>>()
  let next = 0
  return (piece) => {
    if (order[next]?.hash !== piece.hash) return read(piece)
    for (let at = next + begun.size; at < Math.min(order.length, next + READ_AHEAD); at++)
      begun
        .set(at, read(order[at]))
        .get(at)
        ?.catch(() => {})
    const bytes = begun.get(next) as Promise<Uint8Array>
    begun.delete(next++)
    return bytes
  }
}

async function find(
  objects: Objects,
  noticeboard: Noticeboard,
  authority: Authority,
  model: string,
): Promise<ArchivedModel> {
  const deletions = new Deletions(noticeboard)
  const catalogue = new Catalogue({ objects, authority, noticeboard, deletions })
  await catalogue.read()
  const { faults } = catalogue
  const head = catalogue.heads().get(model)
  if (!head) {
    const names =
      [...catalogue.heads().keys()].slice(0, 10).map(quote).join(', ') || `nothing of mesh ${authority.mesh}`
    const lack = `The archive ${printable(objects.location)} has no model ${quote(model)}. It has ${names}.`
    const cause = catalogue.isEmpty ? await wrongMeshIn(objects, authority.mesh) : faults[0]
    throw cause ?? new WeightSyncError('not_found', lack)
  }
  const shelf = new Shelf({ objects, authority }, placeOf(head), (fault) => faults.push(fault))
  const stock = await shelf.takeStock()
  const channels = channelsOf(new Channels(noticeboard, deletions), model)
  const line = new Set<VersionRecord>()
  for (const id of [idOf(head), ...channels.map(({ version }) => version?.id)])
    for (
      let at = stock.versions.get(id ?? '');
      at && !authority.isPastCutoff(at);
      at = stock.versions.get(at.parent ?? '')
    )
      line.add(at)
  const versions = [...line].sort((a, b) => b.seq - a.seq)

  const select = (at: string): VersionRecord | undefined => {
    const channel = channels.find(({ name }) => name === at)
    if (channel) return stock.versions.get(channel.version?.id ?? '')
    const { seq, id } = /^[0-9a-f]+$/i.test(at) ? parseSelector(at) : {}
    const found = versions.filter((each) => each.seq === seq || (id && idOf(each).startsWith(id)))
    return seq !== undefined || found.length === 1 ? found[0] : undefined
  }
  return {
    faults,
    log: () => versions.map((each) => logEntryOf(each, channels, { retained: !!stock.route(idOf(each)), pins: [] })),
    async open(at) {
      const version = at === undefined ? head : select(at)
      if (!version)
        throw new WeightSyncError(
          'not_found',
          `The archive has no version ${quote(at ?? '')} of ${quote(model)}. \`log\` lists those that it has.`,
        )
      const route = stock.route(idOf(version))
      if (!route)
        throw new WeightSyncError(
          'gone',
          `The archive lacks part of ${nameOf(version)}. \`log\` shows the versions that it retains, and --at chooses one.`,
        )
      const files = new Map<string, Uint8Array>()
      for (const file of version.files) files.set(file.name, await shelf.piece(file))
      const read = readingAhead(shelf.piece, stock.expand((route.snapshot ?? route.base).pieces))
      return { version: toVersion(version), source: await streamRoute(route, read), files }
    },
  }
}

/** `trusted` is a ticket or a mesh's id. All is checked against it, as by a member. */
export async function withArchivedModel<T>(
  { archive, trusted, proxy, signal }: { archive: string; trusted: string; proxy?: string; signal: AbortSignal },
  model: string,
  use: (archived: ArchivedModel) => Promise<T>,
): Promise<T> {
  const ticket = looksLikeTicket(trusted) ? parseTicket(trusted) : undefined
  const authority = new Authority(ticket?.grant.mesh ?? parsePeer(trusted))
  const pool = new MemoryPool(new MemoryLedger(Infinity), 0)
  const noticeboard = new Noticeboard({
    clock,
    authority,
    pool,
    peer: '',
    links: new Map(),
    store: { histories: new Map() },
  })
  if (ticket?.roster) await noticeboard.post(ticket.roster)
  const [bucket, ended] = [await openBucket(archive, proxy), sharedController()]
  try {
    return await withSignals([signal, ended.signal], async (stopped) => {
      const objects = new Objects({ bucket, mesh: authority.mesh, clock, stopped })
      return find(objects, noticeboard, authority, model)
        .then(use)
        .finally(() => ended.abort())
    })
  } finally {
    bucket.close()
  }
}
