import type { Controls } from '../channels/controls.js'
import type { Retirement } from '../channels/retirement.js'
import type { Steering } from '../channels/steering.js'
import type { Drafts } from '../follow/drafts.js'
import type { Follower } from '../follow/follower.js'
import type { Announcer } from '../publish/announcer.js'
import type { Publisher } from '../publish/publisher.js'
import type { AttachedClients } from '../replica/attached-clients.js'
import type { Leases } from '../replica/leases.js'
import type { Readers } from '../replica/readers.js'
import type { Replica } from '../replica/replica.js'
import type { Serving } from '../replica/serving.js'
import type { Rounds } from '../rounds/rounds.js'
import type { TaskGroup } from '../runtime/tasks.js'
import type { Repair } from '../upkeep/repair.js'
import type { Signatures } from '../upkeep/signatures.js'
import type { Snapshots } from '../upkeep/snapshots.js'
import type { Readiness } from './readiness.js'

/** Where calls and news enter one model. Only this folder sees the list: nothing on it knows of the list. */
export interface ModelServices extends Rounds {
  tasks: TaskGroup
  replica: Replica
  serving: Serving
  steering: Steering
  retirement: Retirement
  controls: Controls
  readers: Readers
  leases: Leases
  clients: AttachedClients
  follower: Follower
  drafts: Drafts
  publisher: Publisher
  announcer: Announcer
  snapshots: Snapshots
  signatures: Signatures
  repair: Repair
  readiness: Readiness
}
