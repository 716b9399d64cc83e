import { WeightSyncError } from '../../errors.js'
import { type Credential, ROLES, type Role, type RosterRecord } from './member-records.js'
import { describe, refOf, type VersionRecord } from './model-records.js'
import { checkSignature, type Envelope, idOf } from './record.js'

/** A record that carries the proof of its author's role. */
export type Credited = Envelope & { credential: Credential | null }

const MAX_REMEMBERED = 4096

export function atLeast(role: Role | undefined, needed: Role): boolean {
  return role !== undefined && ROLES.indexOf(role) >= ROLES.indexOf(needed)
}

export function ticketOf(credential: Credential | null | undefined): string | null {
  return credential ? idOf(credential.grant) : null
}

/** Who may do what in a mesh, judged from its id (the owner's peer id), the roster and credentials alone. */
export class Authority {
  readonly mesh: string
  #roster: RosterRecord | null = null
  #allowed = new Map<string, Role>()
  #revoked = new Set<string>()
  readonly #proven = new Set<string>()

  constructor(mesh: string) {
    this.mesh = mesh
  }

  get roster(): RosterRecord | null {
    return this.#roster
  }

  /** Says whether it was newer than the one held. An older roster changes nothing. */
  async adopt(roster: RosterRecord): Promise<boolean> {
    await this.#checkByOwner(roster)
    if (this.#roster && roster.counter <= this.#roster.counter) return false
    this.#roster = roster
    this.#allowed = new Map(roster.allowed.map(({ peer, role }) => [peer, role]))
    this.#revoked = new Set(roster.revoked)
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
    if (this.#proven.size >= MAX_REMEMBERED) this.#proven.clear()
    this.#proven.add(proof)
  }

  isRevoked(peer: string, credential: Credential | null | undefined): boolean {
    return this.#revoked.has(peer) || (!this.#allowed.has(peer) && this.#revoked.has(ticketOf(credential) ?? ''))
  }

  /** The credential must have been authenticated. The roster's word goes before a ticket's. */
  roleOf(peer: string, credential: Credential | null | undefined): Role | undefined {
    if (peer === this.mesh) return 'writer'
    if (this.isRevoked(peer, credential)) return undefined
    return this.#allowed.get(peer) ?? credential?.grant.role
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

  /** Whether a head that is already held must be given up. One below the owner's will simply be overtaken. */
  isPastCutoff(version: VersionRecord): boolean {
    return !this.mayBeHead(version) && this.#cutoffs(version).every(({ seq }) => version.seq >= seq)
  }

  #retirements({ author, credential }: Credited): RosterRecord['retired'] {
    return this.#roster?.retired.filter(({ subject }) => subject === author || subject === ticketOf(credential)) ?? []
  }

  #cutoffs(version: VersionRecord): { seq: number; id: string }[] {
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
