import type { ModelHistory } from '../../history/store/model-history.js'
import type { PieceStore } from '../../history/store/piece-store.js'
import type { MemoryPool } from '../../weights/memory/ledger.js'
import type { Workers } from '../../weights/patch/jobs.js'
import type { Mesh } from '../mesh/mesh.js'
import type { VersionMaker } from '../publish/version-maker.js'
import type { Replica } from '../replica/replica.js'
import type { Room } from '../replica/room.js'
import type { Runtime } from '../runtime/runtime.js'
import type { Spawner } from '../runtime/tasks.js'
import type { Suppliers } from '../transfer/suppliers.js'
import type { Transfers } from '../transfer/transfers.js'
import { Intake } from './intake.js'
import { Learner } from './learner.js'
import { MergeMaker } from './merge-maker.js'
import { MergeStates } from './merge-states.js'
import { Merger } from './merger.js'
import { Offers } from './offers.js'
import { OpenRound } from './open-round.js'
import type { Policies } from './policies.js'
import { Receipts } from './receipts.js'

export interface RoundNeeds
  extends Pick<Runtime, 'env' | 'clock' | 'problems' | 'changes'>,
    Pick<Mesh, 'peer' | 'authority' | 'identity' | 'noticeboard' | 'requests' | 'neighbours'> {
  tasks: Spawner
  workers: Workers
  pieces: PieceStore
  room: Room
  /** For records that are not stored yet. */
  pool: MemoryPool
  suppliers: Suppliers
  transfers: Transfers
  policies: Policies
  history: ModelHistory
  replica: Replica
  maker: VersionMaker
}

/** One model's rounds: a learner's side, and a writer's. */
export interface Rounds {
  learner: Learner
  offers: Offers
  intake: Intake
  merger: Merger
}

export function assembleRounds(needs: RoundNeeds): Rounds {
  const receipts = new Receipts(needs)
  const round = new OpenRound({ ...needs, receipts })
  const merges = new MergeMaker({ ...needs, round, states: new MergeStates(needs) })
  const merger = new Merger({ ...needs, merges, round })
  const intake = new Intake({ ...needs, round, receipts, merger })
  const offers = new Offers({ ...needs, intake, receipts })
  return { learner: new Learner({ ...needs, offers }), offers, intake, merger }
}
