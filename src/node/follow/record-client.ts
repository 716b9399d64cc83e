import { raceSignal } from 'race-signal'
import { toWeightSyncError, WeightSyncError } from '../../errors.js'
import type { Authority } from '../../history/records/authority.js'
import {
  describe,
  parentOf,
  type SnapshotRecord,
  type VersionRecord,
  type VersionRef,
} from '../../history/records/model-records.js'
import { idOf } from '../../history/records/record.js'
import type { Archive } from '../archive/archive.js'
import type { Witnesses } from '../members/cutoffs.js'
import { MAX_VERSIONS } from '../mesh/messages.js'
import type { Requests } from '../mesh/requests.js'
import type { Env } from '../runtime/env.js'
import { briefly } from '../runtime/waiting.js'
import { ARCHIVE, type Suppliers } from '../transfer/suppliers.js'

const MEMBERS_ASKED = 3
/** A member that is slow to answer holds up a revocation for no longer, nor the archive what members could give. */
const PATIENCE_MS = 5000

interface RecordClientNeeds {
  env: Env
  stopped: AbortSignal
  authority: Authority
  requests: Requests
  suppliers: Pick<Suppliers, 'blame'>
  archive: Archive | undefined
}

/** Asks other members and the archive for a model's records, and checks what they give. */
export class RecordClient {
  readonly #needs: RecordClientNeeds
  readonly witnesses: Witnesses = {
    confirm: async (model, version, peers) =>
      ((await briefly(this.#needs.env, PATIENCE_MS, this.versions(model, version, 1, peers)))?.length ?? 0) > 0,
    snapshots: async (model, peers) =>
      (await briefly(this.#needs.env, PATIENCE_MS, this.#snapshots(model, peers))) ?? [],
  }

  constructor(needs: RecordClientNeeds) {
    this.#needs = needs
  }

  /** Throws unless these are `from` and its ancestors, newest first, each signed by a present or former writer. */
  async check(model: string, from: VersionRef, versions: readonly VersionRecord[]): Promise<void> {
    let expected: VersionRef | undefined = from
    for (const version of versions) {
      await this.#needs.authority.checkVersion(version)
      if (idOf(version) !== expected?.id || version.seq !== expected.seq || version.model !== model)
        throw new WeightSyncError('bad_record', `The records behind ${describe(model, from)} do not link up.`)
      expected = parentOf(version)
    }
  }

  /** `from` and its ancestors, newest first, from the first of a few members that has any. */
  async versions(model: string, from: VersionRef, count: number, peers: string[]): Promise<VersionRecord[]> {
    const { stopped, requests, suppliers } = this.#needs
    let failure: WeightSyncError | undefined
    for (const peer of this.#few(peers)) {
      try {
        const { versions } = await requests.ask(peer, 'versions', { model, from, count: Math.min(MAX_VERSIONS, count) })
        await this.check(model, from, versions)
        if (versions.length > 0) return versions
      } catch (error) {
        stopped.throwIfAborted()
        suppliers.blame(peer, model, error)
        failure ??= toWeightSyncError(error)
      }
    }
    const archived = await this.#askArchive(peers, (archive) => archive.versions(model, from, count))
    if (failure && archived.length === 0) throw failure
    return archived
  }

  /** The newest snapshots of a few of these members, as far as a writer vouches for them. */
  async snapshots(model: string, peers: string[], upTo?: number): Promise<SnapshotRecord[]> {
    const asking = [
      this.#snapshots(model, peers, upTo),
      this.#askArchive(peers, (archive) => archive.snapshots(model, upTo)),
    ]
    const all = await raceSignal(Promise.all(asking), this.#needs.stopped)
    return all.flat().filter((snapshot) => this.#needs.authority.vouchesFor(snapshot))
  }

  /** The best placed, and one of the rest by chance, so that whoever keeps trying asks them all. */
  #few(suppliers: string[]): string[] {
    const peers = suppliers.filter((peer) => peer !== ARCHIVE)
    const rest = peers.slice(MEMBERS_ASKED - 1)
    return [...peers.slice(0, MEMBERS_ASKED - 1), ...rest.splice(Math.floor(this.#needs.env.random() * rest.length), 1)]
  }

  async #askArchive<T>(peers: string[], ask: (archive: Archive) => Promise<T[]>): Promise<T[]> {
    const { env, archive } = this.#needs
    if (!archive || !peers.includes(ARCHIVE)) return []
    return (await (peers.length > 1 ? briefly(env, PATIENCE_MS, ask(archive)) : ask(archive))) ?? []
  }

  async #snapshots(model: string, peers: string[], upTo?: number): Promise<SnapshotRecord[]> {
    const { authority, requests, suppliers } = this.#needs
    const ask = async (peer: string): Promise<SnapshotRecord[]> => {
      const { snapshots } = await requests.ask(peer, 'snapshots', { model, upTo })
      for (const snapshot of snapshots) await authority.authenticate(snapshot)
      return snapshots.filter((snapshot) => snapshot.model === model)
    }
    const asking = this.#few(peers).map((peer) => ask(peer).catch((error) => suppliers.blame(peer, model, error)))
    return (await Promise.all(asking)).flatMap((snapshots) => snapshots ?? [])
  }
}
