import type { Clock } from '../../clock.js'
import { quote, WeightSyncError } from '../../errors.js'
import {
  carrierName,
  carrierOf,
  type Directive,
  deletionBefore,
  REMEMBERED_PROMOTIONS,
} from '../../history/records/directives.js'
import { MAX_MODELS, type PolicyRecord } from '../../history/records/member-records.js'
import { beats, type VersionRecord, type VersionRef } from '../../history/records/model-records.js'
import type { Signer } from '../../history/records/record.js'
import { JobQueue } from '../../job-queue.js'
import type { Directives } from '../members/directives.js'
import type { Identity } from '../members/identity.js'
import type { NoticeFiles } from '../members/notice-files.js'
import type { Noticeboard } from '../members/noticeboard.js'
import type { Presence } from '../mesh/presence.js'

interface DirectingNeeds {
  clock: Clock
  identity: Identity
  signer: Signer
  noticeboard: Noticeboard
  directives: Directives
  rules: Pick<NoticeFiles, 'enact'>
  presence: Pick<Presence, 'nextCounter'>
}

/** Signs a writer's promotions and deletions, stores them, and tells the mesh. */
export class Directing {
  readonly #needs: DirectingNeeds
  readonly #queue = new JobQueue()

  constructor(needs: DirectingNeeds) {
    this.#needs = needs
  }

  /** `null` clears the channel. */
  point(head: VersionRecord, channel: string, version: VersionRef | null): Promise<void> {
    const { clock, identity, directives } = this.#needs
    const { model } = head
    return this.#enact(() => {
      const earlier = directives.channel(model, channel)?.promotions ?? []
      const promotion = { version, by: identity.peer, time: Math.max(0, clock.date()) }
      const after = deletionBefore(head)
      return {
        kind: 'channel',
        model,
        channel,
        after,
        promotions: [promotion, ...earlier].slice(0, REMEMBERED_PROMOTIONS),
      }
    })
  }

  /** `head` is this node's. */
  delete(model: string, head: VersionRef): Promise<void> {
    const { clock, noticeboard } = this.#needs
    return this.#enact(() => {
      // So that members of the first release, which delete nothing, follow what is published under the name later.
      const heads = noticeboard
        .others()
        .flatMap(
          ({ peer }) => (noticeboard.roleOf(peer) === 'writer' && noticeboard.positionOf(peer, model)?.head) || [],
        )
      const last = heads.reduce((best, other) => (beats(other, best) ? other : best), head)
      return { kind: 'deletion', model, last, time: Math.max(0, clock.date()) }
    })
  }

  #enact(make: () => Directive): Promise<void> {
    const { identity, signer, noticeboard, rules, presence } = this.#needs
    return this.#queue.run(async () => {
      const directive = make()
      const kept = noticeboard.policies.get(carrierName(directive))
      if (!kept && noticeboard.policies.size >= MAX_MODELS) {
        const message = `A mesh can have ${MAX_MODELS} channels, deleted models and merge policies together.`
        throw new WeightSyncError('too_large', `${message} Use another mesh for ${quote(directive.model)}.`)
      }
      const counter = Math.max((kept?.counter ?? 0) + 1, presence.nextCounter())
      const { credential } = identity
      await rules.enact(
        await signer.sign<PolicyRecord>({ type: 'policy', counter, ...carrierOf(directive), credential }),
      )
    })
  }
}
