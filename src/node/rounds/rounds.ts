import type { Following } from '../follow/following.js'
import type { VersionMaker } from '../publish/version-maker.js'
import { Intake } from './intake.js'
import { Learner } from './learner.js'
import { MergeMaker } from './merge-maker.js'
import { MergeStates } from './merge-states.js'
import { Merger } from './merger.js'
import { Offers } from './offers.js'
import { OpenRound } from './open-round.js'
import type { Policies } from './policies.js'
import { Receipts } from './receipts.js'

export interface RoundNeeds extends Following {
  policies: Policies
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
  const offers = new Offers({ ...needs, round, intake, receipts })
  return { learner: new Learner({ ...needs, offers, receipts }), offers, intake, merger }
}
