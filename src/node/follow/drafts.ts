import type { VersionRecord } from '../../history/records/model-records.js'
import { idOf } from '../../history/records/record.js'
import type { Answer, Request } from '../mesh/messages.js'
import { type Adoption, Draft, type Drafted } from './draft.js'
import type { FollowNeeds } from './following.js'

/** An author that says nothing for this long has died, or been cut off. */
const SILENCE_MS = 30_000

/** Keeps at most one draft of a model, and only while it could become the next version. */
export class Drafts {
  readonly #needs: FollowNeeds
  #held: { draft: Draft; number: number } | undefined
  #cancelDeadline: (() => void) | undefined

  constructor(needs: FollowNeeds) {
    this.#needs = needs
    // One that is signed ends when its catch-up does.
    needs.replica.on('stored', () => this.#held?.draft.isSigned || this.drop())
  }

  answer({ parent, draft: number, from, pieces, abandoned }: Request<'draft'>, author: string): Answer<'draft'> {
    const { clock, tasks, noticeboard, replica, declinesDrafts } = this.#needs
    const { current } = replica
    const held = this.#held?.draft.isDropped ? undefined : this.#held
    const isUsable =
      !declinesDrafts && noticeboard.roleOf(author) === 'writer' && current && idOf(current.version) === parent
    if (!isUsable || replica.isHalted || (held && (held.draft.author !== author || held.draft.isSigned)))
      return { wanted: false }
    if (abandoned || (held?.number !== number && from > 0)) {
      if (held?.number === number) this.drop()
      return { wanted: false }
    }
    if (held?.number !== number) {
      this.drop()
      this.#held = { draft: new Draft(this.#needs, current, author), number }
      tasks.spawn(this.#held.draft.ended)
    }
    const { draft } = this.#held as { draft: Draft }
    draft.extend(from, pieces)
    this.#cancelDeadline?.()
    this.#cancelDeadline = clock.after(SILENCE_MS, () => draft.drop(), { idle: true })
    return { wanted: !draft.isDropped }
  }

  /** Sees the draft through if it is that version's, and else has it give its room back. Call `drop` afterwards. */
  complete(version: VersionRecord, adoption: Adoption): Promise<Drafted | undefined> | undefined {
    this.#cancelDeadline?.()
    return this.#held?.draft.complete(version, adoption)
  }

  /** With `signedOnly`, a draft of a later version stays. */
  drop({ signedOnly } = { signedOnly: false }): void {
    if (!this.#held || (signedOnly && !this.#held.draft.isSigned)) return
    this.#cancelDeadline?.()
    this.#held.draft.drop()
    this.#held = undefined
  }
}
