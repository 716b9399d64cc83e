import { LRUCache } from 'lru-cache'
import { WeightSyncError } from '../../errors.js'
import {
  type Credential,
  type Retirement,
  ROLES,
  type Role,
  type RosterRecord,
  type Standing,
} from './member-records.js'
import { describe, refOf, type SnapshotRecord, type VersionRecord, type VersionRef } from './model-records.js'
import { checkSignature, type Envelope, idOf } from './record.js'
import { type Standings, standingsUnder, UNSETTLED, withRoster } from './roster.js'
import type { Rule } from './rules.js'

/** A record that carries the proof of its author's role. */
export type Credited = Envelope & { credential: Credential | null }

export function atLeast(role: Role | undefined, needed: Role): boolean {
  return role !== undefined && ROLES.indexOf(role) >= ROLES.indexOf(needed)
}

export function ticketOf(credential: Credential | null | undefined): string | null {
  return credential ? idOf(credential.grant) : null
}

/** An owner that gave a peer a lesser role, unaware that a ticket had made it a writer, has yet to name its cut-offs. */
export function retirementOf(standing: Standing, credential: Credential | null | undefined): Retirement | undefined {
  const wasWriter = standing.role !== 'writer' && credential?.grant.role === 'writer'
  return standing.retirement ?? (wasWriter ? UNSETTLED : undefined)
}

/** Who may do what in a mesh, judged from its id (the owner's peer id), the roster and credentials alone. */
export class Authority {
  readonly mesh: string
  #rosters: readonly RosterRecord[] = []
  #standings: Standings = new Map()
  readonly #proven = new LRUCache<string, true>({ max: 2048 })

  constructor(mesh: string) {
    this.mesh = mesh
  }

  /** The newest. */
  get roster(): RosterRecord | null {
    return this.#rosters[0] ?? null
  }

  /** Newest first. There are several only while the owner has yet to reconcile them. */
  get rosters(): readonly RosterRecord[] {
    return this.#rosters
  }

  get standings(): Standings {
    return this.#standings
  }

  /** Says whether it held anything new. No roster undoes a decision that its signer did not know of. */
  async adopt(roster: RosterRecord): Promise<boolean> {
    await this.#checkByOwner(roster)
    const rosters = withRoster(this.#rosters, roster)
    if (!rosters) return false
    this.#rosters = rosters
    this.#standings = standingsUnder(rosters)
    return true
  }

  /** Checks a record's signature, and that its credential, if it has one, is genuine and its author's. */
  async authenticate(record: Credited): Promise<void> {
    await checkSignature(record, this.mesh)
    if (record.credential) await this.checkCredential(record.credential, record.author)
  }

  async checkCredential(credential: Credential, peer: string): Promise<void> {
    const { grant, admission } = credential
    if (admission.peer !== peer || admission.author !== grant.key || admission.time > (grant.expires ?? Infinity)) {
      throw new WeightSyncError('bad_record', `The credential that ${peer} gave does not admit it.`)
    }
    const proof = JSON.stringify(credential)
    if (this.#proven.has(proof)) return
    await this.#checkByOwner(grant)
    await checkSignature(admission, this.mesh)
    this.#proven.set(proof, true)
  }

  isRevoked(peer: string, credential: Credential | null | undefined): boolean {
    return this.#standingOf(peer, credential) === 'revoked'
  }

  /** The credential must have been authenticated. The roster's word goes before a ticket's. */
  roleOf(peer: string, credential: Credential | null | undefined): Role | undefined {
    if (peer === this.mesh) return 'writer'
    const standing = this.#standingOf(peer, credential)
    return standing === 'revoked' ? undefined : (standing ?? credential?.grant.role)
  }

  isWriter(record: Credited): boolean {
    return this.roleOf(record.author, record.credential) === 'writer'
  }

  /** Passes what a present or former writer signed: enough for an ancestor of a version that may be the head. */
  async checkVersion(version: VersionRecord): Promise<void> {
    await this.authenticate(version)
    if (this.isWriter(version) || version.credential?.grant.role === 'writer' || this.#retirements(version).length > 0)
      return
    throw new WeightSyncError(
      'forbidden',
      `${version.author} signed ${describe(version.model, refOf(version))} without the writer role.`,
    )
  }

  /** A former writer's version may be the head only if the owner named it when taking the role away. */
  mayBeHead(version: VersionRecord): boolean {
    return this.isWriter(version) || this.#cutoffs(version).some(({ id }) => id === idOf(version))
  }

  /** Whether a head that is already held must be given up. One below every cut-off will simply be overtaken. */
  isPastCutoff(version: VersionRecord): boolean {
    if (this.mayBeHead(version)) return false
    const cutoffs = this.#cutoffs(version)
    if (cutoffs.length > 0) return cutoffs.some(({ seq }) => version.seq >= seq)
    return this.#retirements(version).every(({ open }) => !open)
  }

  /** Whether it counts: a writer signed it, or the owner named it when its author lost the role. */
  vouchesFor(record: SnapshotRecord | Rule): boolean {
    return this.isWriter(record) || this.#retirements(record).some(({ records }) => records.includes(idOf(record)))
  }

  isByFormerWriter(record: Credited): boolean {
    return !this.isWriter(record) && this.#retirements(record).length > 0
  }

  #standingOf(peer: string, credential: Credential | null | undefined): Role | 'revoked' | undefined {
    return (this.#standings.get(peer) ?? this.#standings.get(ticketOf(credential) ?? ''))?.role
  }

  #retirements({ author, credential }: Credited): Retirement[] {
    const standings = [author, ticketOf(credential) ?? ''].flatMap((subject) => this.#standings.get(subject) ?? [])
    const named = standings.flatMap(({ retirement }) => retirement ?? [])
    return named.length > 0 ? named : standings.slice(0, 1).flatMap((each) => retirementOf(each, credential) ?? [])
  }

  #cutoffs(version: VersionRecord): VersionRef[] {
    return this.#retirements(version).flatMap(({ heads }) => heads.filter(({ model }) => model === version.model))
  }

  async #checkByOwner(record: Envelope): Promise<void> {
    await checkSignature(record, this.mesh)
    if (record.author === this.mesh) return
    throw new WeightSyncError(
      'forbidden',
      `Only the mesh's owner signs a ${record.type}, and ${record.author} is not it.`,
    )
  }
}
