// Checks a data folder from its bytes alone, with no node.
import { quote, WeightSyncError } from '../errors.js'
import { sourceOfWeights } from '../weights/weights.js'
import { type Attestation, digestTensors, makeAttestation } from './attestation.js'
import { Authority } from './authority.js'
import type { Selector } from './branch.js'
import { type Membership, type Rules, readDataFolder, readKey } from './data-folder.js'
import type { Files } from './files.js'
import { refOf, type VersionRecord, type VersionRef } from './model-records.js'
import { modelFolder } from './paths.js'
import { idOf, Signer } from './record.js'
import { nameOf, storedPieces } from './replay.js'
import { Store } from './store.js'
import { Verifier } from './verifier.js'

export interface VerifyOptions {
  /** By default, every version. */
  from?: Selector
  to?: Selector
  /** Signs an attestation of the last version in the range, if nothing is wrong. */
  attest?: boolean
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
  counts: Verifier['counts']
  /** Each message names the version, or for a file that belongs to none, the file. */
  problems: Verifier['problems']
  /** Files with one of their two copies damaged. Nothing is lost, and a node mends them when it starts. */
  repairable: string[]
  attestation?: Attestation
}

async function verifyOnce(files: Files, model: string, options: VerifyOptions): Promise<Verification> {
  const membership = await files.readSealed<Membership>('membership')
  const store = await Store.open(files)
  const history = store.histories.get(model)
  if (!membership || !history?.head) {
    const held = [...store.histories.keys()].map(quote).join(', ') || 'none'
    throw new WeightSyncError('not_found', `The data folder has no model ${quote(model)}. It has: ${held}.`)
  }
  const authority = new Authority(membership.mesh)
  const roster = (await files.readSealed<Rules>('rules'))?.roster
  if (roster) await authority.adopt(roster)
  const key = await readKey(files)
  await files.readSealed('members')

  const last = options.to === undefined ? history.head : await history.branch.resolve(options.to)
  const first = options.from === undefined ? undefined : (await history.branch.resolve(options.from)).seq
  if (first !== undefined && first > last.seq) {
    throw new WeightSyncError('bad_argument', `The range starts at version ${first}, after its end at ${last.seq}.`)
  }
  const verifier = new Verifier(history, authority, storedPieces(store.pieces), options.signal)
  const { counts, problems } = verifier
  problems.push(...history.damage.map((message) => ({ seq: null, message })))
  await verifier.checkRecords(first ?? 1, last)
  const retained = [...history.retained.values()]
    .map(({ version }) => version)
    .filter(({ seq }) => seq >= (first ?? 1) && (options.to === undefined || seq <= last.seq))
    .sort((a, b) => a.seq - b.seq)
  for (const [index, version] of retained.entries()) {
    await verifier.checkWeights(version)
    options.onProgress?.(index + 1, retained.length)
  }
  for (const { record, mergedInto } of history.contributions.all()) {
    for (const { hash } of mergedInto === null ? record.pieces : []) {
      if (await store.pieces.get(hash)) continue
      problems.push({
        seq: record.base.seq,
        message: `A waiting contribution to version ${record.base.seq} of ${quote(model)} is damaged.`,
      })
    }
  }
  for (const id of history.protectedIds()) {
    if (!history.route(id))
      problems.push({
        seq: null,
        message: `Version ${id.slice(0, 12)} of ${quote(model)} is the head or pinned, but cannot be rebuilt.`,
      })
  }

  const result = { ok: problems.length === 0, model, mesh: membership.mesh, version: refOf(last), counts, problems }
  if (!options.attest || !result.ok) return { ...result, repairable: files.repaired }
  const route = history.route(idOf(last))
  const weights = await verifier.weightsOf(idOf(last))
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
    roster: authority.roster,
    credential: membership.credential,
    tensors: await digestTensors(sourceOfWeights(weights), options),
  })
  return { ...result, repairable: files.repaired, attestation }
}

const ATTEMPTS = 3

/** Needs no daemon, and may run beside one: it takes no lock and writes nothing. */
export async function verifyFolder(dir: string, model: string, options: VerifyOptions = {}): Promise<Verification> {
  const headFile = async (files: Files): Promise<string> =>
    JSON.stringify(await files.readSealed(`${modelFolder(model)}/head`))
  for (let attempt = 1; ; attempt++) {
    const before = await headFile(await readDataFolder(dir))
    const result = await verifyOnce(await readDataFolder(dir), model, options)
    // A running daemon may have reclaimed what was being read, which is no damage.
    if (result.ok || attempt === ATTEMPTS || before === (await headFile(await readDataFolder(dir)))) return result
  }
}
