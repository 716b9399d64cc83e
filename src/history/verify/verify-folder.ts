// Checks a data folder from its bytes alone, with no node.
import { systemClock } from '../../clock.js'
import { quote, WeightSyncError } from '../../errors.js'
import { realCoding, type Workers } from '../../weights/patch/jobs.js'
import { scanOf } from '../../weights/tensors/source.js'
import type { PieceReader } from '../content/payload.js'
import { storedPieces } from '../content/replay.js'
import { type Membership, readDataFolder, readKey, readRules } from '../folder/data-folder.js'
import type { Files } from '../folder/files.js'
import { modelFolder } from '../folder/paths.js'
import { Authority } from '../records/authority.js'
import { nameOf, refOf, type VersionRecord, type VersionRef } from '../records/model-records.js'
import { idOf, Signer } from '../records/record.js'
import type { Selector } from '../store/branch.js'
import { Store } from '../store/store.js'
import { type Attestation, digestTensors, makeAttestation } from './attestation.js'
import { VersionChecker } from './version-checker.js'
import { Workspace } from './workspace.js'

export interface VerifyOptions {
  /** By default, every version. */
  from?: Selector
  to?: Selector
  /** Signs an attestation of the last version in the range, if nothing is wrong. */
  attest?: boolean
  /** A model that does not fit in this twice is rebuilt in temporary files. By default there is no limit. */
  maxMemory?: number
  workers?: Workers
  signal?: AbortSignal
  /** In retained versions. */
  onProgress?: (done: number, total: number) => void
}

export interface Verification {
  ok: boolean
  model: string
  mesh: string
  /** The last version in the range. */
  version: VersionRef
  counts: VersionChecker['counts']
  /** Each message names the version, or for a file that belongs to none, the file. */
  problems: VersionChecker['problems']
  /** Files with one of their two copies damaged. Nothing is lost, and a node mends them when it starts. */
  repairable: string[]
  attestation?: Attestation
}

/** Tells a piece that a running daemon has reclaimed since `store` was opened, which is `gone`, from a damaged one. */
function besideDaemon(store: Store, open: () => Promise<Files>): PieceReader {
  const read = storedPieces(store.pieces)
  let latest = store
  const damaged = new Set<string>()
  return (piece) =>
    read(piece).catch(async (error: unknown) => {
      if (!damaged.has(piece.hash) && latest.pieces.claims(piece.hash) > 0) latest = await Store.open(await open())
      if (latest.pieces.claims(piece.hash) === 0)
        throw new WeightSyncError('gone', 'The daemon reclaimed the version while it was being read. Pin it first.')
      damaged.add(piece.hash)
      throw error
    })
}

async function verifyOnce(
  open: () => Promise<Files>,
  model: string,
  options: VerifyOptions,
  workspace: Workspace,
): Promise<Verification> {
  const files = await open()
  const membership = await files.readSealed<Membership>('membership')
  const store = await Store.open(files, { workers: options.workers })
  const history = store.histories.get(model)
  if (!membership || !history?.head) {
    const held = [...store.histories.keys()].map(quote).join(', ') || 'none'
    throw new WeightSyncError('not_found', `The data folder has no model ${quote(model)}. It has: ${held}.`)
  }
  const authority = new Authority(membership.mesh)
  for (const roster of (await readRules(files)).rosters) await authority.adopt(roster)
  const key = await readKey(files)
  for (const path of ['format', 'members']) await files.readSealed(path)

  const last = options.to === undefined ? history.head : await history.branch.resolve(options.to)
  const first = options.from === undefined ? undefined : (await history.branch.resolve(options.from)).seq
  if (first !== undefined && first > last.seq) {
    throw new WeightSyncError('bad_argument', `The range starts at version ${first}, after its end at ${last.seq}.`)
  }
  const checker = new VersionChecker(history, authority, besideDaemon(store, open), workspace)
  const { counts, problems } = checker
  problems.push(...history.damage.map((message) => ({ seq: null, message })))
  await checker.checkRecords(first ?? 1, last)
  const retained = [...history.retained.values()]
    .map(({ version }) => version)
    .filter(({ seq }) => seq >= (first ?? 1) && (options.to === undefined || seq <= last.seq))
    .sort((a, b) => a.seq - b.seq)
  for (const [index, version] of retained.entries()) {
    await checker.checkWeights(version)
    options.onProgress?.(index + 1, retained.length)
  }
  await checker.checkContributions(first ?? 1, options.to === undefined ? Infinity : last.seq)
  for (const id of history.protectedIds()) {
    if (!history.baseOf(id))
      problems.push({
        seq: null,
        message: `Version ${id.slice(0, 12)} of ${quote(model)} is the head or pinned, but cannot be rebuilt.`,
      })
  }

  const result = { ok: problems.length === 0, model, mesh: membership.mesh, version: refOf(last), counts, problems }
  if (!options.attest || !result.ok) return { ...result, repairable: files.repaired }
  const route = history.route(idOf(last))
  const weights = await checker.take(idOf(last))
  if (!route || !weights)
    throw new WeightSyncError(
      'gone',
      `The weights of ${nameOf(last)} are no longer retained, so they cannot be attested.`,
    )
  if (!key) throw new WeightSyncError('cannot_sign', 'The data folder holds no key to sign an attestation with.')
  const lineage: VersionRecord[] = []
  for await (const version of history.branch.walk(last)) {
    if (version.seq < (first ?? 1)) break
    lineage.push(version)
  }
  const attestation = await makeAttestation(new Signer(key, membership.mesh), {
    lineage: lineage.reverse(),
    route,
    time: systemClock.date(),
    roster: authority.roster,
    credential: membership.credential,
    tensors: await digestTensors(scanOf(weights.source), options),
  })
  return { ...result, repairable: files.repaired, attestation }
}

const ATTEMPTS = 3

/** `open` gives a new read-only view each time. */
export async function verifyFiles(
  open: () => Promise<Files>,
  model: string,
  options: VerifyOptions = {},
): Promise<Verification> {
  const headFile = async (): Promise<string> =>
    JSON.stringify(await (await open()).readSealed(`${modelFolder(model)}/head`))
  for (let attempt = 1; ; attempt++) {
    const before = await headFile()
    const workspace = new Workspace(realCoding({ signal: options.signal }, options.workers), options.maxMemory)
    const result = await verifyOnce(open, model, options, workspace).finally(() => workspace.close())
    // A running daemon may have changed the lists while they were being read, which is no damage.
    if (result.ok || attempt === ATTEMPTS || before === (await headFile())) return result
  }
}

/** Needs no daemon, and may run beside one: it takes no lock and writes nothing to the folder. */
export function verifyFolder(dir: string, model: string, options: VerifyOptions = {}): Promise<Verification> {
  return verifyFiles(() => readDataFolder(dir), model, options)
}
