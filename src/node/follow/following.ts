import type { MemoryPool } from '../../weights/memory/ledger.js'
import type { Archive } from '../archive/archive.js'
import type { Holding } from '../replica/holding.js'
import type { Suppliers } from '../transfer/suppliers.js'
import type { Transfers } from '../transfer/transfers.js'
import type { Announcements } from './announcements.js'
import { Applier } from './applier.js'
import type { Bases } from './bases.js'
import { Follower } from './follower.js'
import { PastFetch } from './past-fetch.js'
import { Previews } from './previews.js'
import type { RecordClient } from './record-client.js'
import { type Seed, Seeder } from './seeder.js'

export interface FollowNeeds extends Holding {
  /** For records that are not stored yet. */
  pool: MemoryPool
  suppliers: Suppliers
  transfers: Transfers
  records: RecordClient
  announcements: Announcements
  bases: Bases
  archive: Archive | undefined
}

/** How one model's versions come from other members. */
export interface Following extends FollowNeeds {
  previews: Previews
  follower: Follower
  past: PastFetch
}

export function assembleFollowing(needs: FollowNeeds, seed: Seed | undefined): Following {
  const seeder = seed && new Seeder(seed, needs.replica, needs.stopped)
  const previews = new Previews(needs, seeder !== undefined)
  const follower = new Follower({ ...needs, applier: new Applier(needs), previews, seeder })
  return { ...needs, previews, follower, past: new PastFetch(needs) }
}
