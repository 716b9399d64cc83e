import type { CardRecord, Position } from '../../history/records/member-records.js'
import type { MemoryPool } from '../../weights/memory/ledger.js'
import type { Members } from '../members/members.js'
import { Greeter } from './greeter.js'
import type { Links } from './links.js'
import { Neighbours } from './neighbours.js'
import { NoticeSync } from './notice-sync.js'
import { Presence } from './presence.js'
import { Requests } from './requests.js'
import { RollCall } from './roll-call.js'
import type { Transport } from './transport.js'

export interface MeshNeeds extends Members {
  links: Links
  transport: Transport
  inTransit: MemoryPool
  /** Addresses from the ticket. */
  contacts: string[]
  /** Each is a HOST:PORT, or a WebSocket's URL. */
  via: string[]
  /** What its card says of how long it is to be remembered. */
  stay: Pick<CardRecord, 'ephemeral' | 'brief'>
  /** Of one model, or of all. */
  positions(model: string | null): Position[]
}

/** A node that keeps in touch with the other members. */
export interface Mesh extends MeshNeeds {
  requests: Requests
  presence: Presence
  greeter: Greeter
  sync: NoticeSync
  neighbours: Neighbours
  rollCall: RollCall
}

export function assembleMesh(needs: MeshNeeds): Mesh {
  const requests = new Requests(needs)
  const presence = new Presence(needs)
  const greeter = new Greeter({ ...needs, presence })
  const sync = new NoticeSync({ ...needs, requests })
  const parts = { ...needs, requests, presence, greeter, sync }
  return { ...parts, neighbours: new Neighbours(parts), rollCall: new RollCall(parts) }
}
