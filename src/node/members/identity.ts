import { quote, WeightSyncError } from '../../errors.js'
import { type Authority, atLeast } from '../../history/records/authority.js'
import type { Credential, Role } from '../../history/records/member-records.js'

/** Who this node is in its mesh, and what it may do. */
export class Identity {
  readonly peer: string
  readonly credential: Credential | null
  /** The models that it follows; `null` for all. */
  readonly models: string[] | null
  readonly name: string | undefined
  /** The channel that it serves in place of the heads. */
  readonly channel: string | undefined
  readonly #authority: Authority

  constructor(
    { peer, credential, models, name, channel }: Pick<Identity, 'peer' | 'credential' | 'models' | 'name' | 'channel'>,
    authority: Authority,
  ) {
    this.peer = peer
    this.credential = credential
    this.models = models
    this.name = name
    this.channel = channel
    this.#authority = authority
  }

  get role(): Role {
    return this.#authority.roleOf(this.peer, this.credential) ?? 'reader'
  }

  follows(model: string): boolean {
    return this.models?.includes(model) ?? true
  }

  requireFollowed(model: string): void {
    if (!this.follows(model))
      throw new WeightSyncError('forbidden', `This node does not follow ${quote(model)}. Add it with --model (models).`)
  }

  requireRole(role: Role, action: string): void {
    if (atLeast(this.role, role)) return
    throw new WeightSyncError(
      'forbidden',
      `This node is a ${this.role}, and only a ${role} can ${action}. The owner can run \`weightsync allow ${this.peer} --role ${role}\`.`,
    )
  }
}
