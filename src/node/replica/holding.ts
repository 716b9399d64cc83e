import type { PieceRef } from '../../history/records/model-records.js'
import type { ModelHistory } from '../../history/store/model-history.js'
import type { PieceStore } from '../../history/store/piece-store.js'
import type { Allocate } from '../../weights/memory/arrays.js'
import type { MemoryLedger } from '../../weights/memory/ledger.js'
import type { Coding, Workers } from '../../weights/patch/jobs.js'
import type { Mesh } from '../mesh/mesh.js'
import type { TaskGroup } from '../runtime/tasks.js'
import { AttachedClients } from './attached-clients.js'
import type { Holder } from './holder.js'
import { Leases } from './leases.js'
import { PlacingHolder } from './placing-holder.js'
import { Readers } from './readers.js'
import { Replica } from './replica.js'
import type { Room } from './room.js'
import { Serving } from './serving.js'
import { StoredVersions } from './stored-versions.js'
import type { WorkingFiles } from './working-files.js'

/** Its `tasks` and `stopped` are the model's own. */
export interface HoldingNeeds extends Omit<Mesh, 'tasks'> {
  tasks: TaskGroup
  history: ModelHistory
  channel: string | undefined
  workers: Workers
  coding: Coding & { signal: AbortSignal }
  pieces: PieceStore
  room: Room
  memory: MemoryLedger
  allocate: Allocate
  working: WorkingFiles
  /** Without it, a model that is in memory stays there, since callers may be reading its arrays. */
  mayMoveToDisk: boolean
  lockTimeout: number | undefined
  /** How many local clients the node needs, beside the daemon's own. */
  minClients: number
  /** Whether the daemon has yet to attach its own. */
  awaitsDaemon(): boolean
  fetchMissing(pieces: PieceRef[], signal?: AbortSignal): Promise<void>
}

/** One model's head and live version, and those who read that. */
export interface Holding extends HoldingNeeds {
  holder: Holder
  readers: Readers
  stored: StoredVersions
  serving: Serving
  replica: Replica
  clients: AttachedClients
  leases: Leases
}

export function assembleHolding(needs: HoldingNeeds): Holding {
  const holder = new PlacingHolder({ ...needs, wantsStep: () => clients.hasAny, onDamage: () => replica.mendSoon() })
  const readers = new Readers(needs.clock, needs.stopped, needs.lockTimeout)
  const stored = new StoredVersions(needs)
  const serving = new Serving({ ...needs, stored, holder, readers })
  const replica: Replica = new Replica({ ...needs, serving })
  const clients: AttachedClients = new AttachedClients({ ...needs, serving, holder })
  replica.on('changed', () => serving.emit('changed'))
  return { ...needs, holder, readers, stored, serving, replica, clients, leases: new Leases(stored, needs.coding) }
}
