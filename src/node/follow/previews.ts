import type { VersionRecord } from '../../history/records/model-records.js'
import type { Answer, Request } from '../mesh/messages.js'
import type { FollowNeeds } from './following.js'
import { type Adoption, Preview, type Previewed } from './preview.js'
import type { Subject } from './preview-stage.js'

/** An author that says nothing for this long has died, or been cut off. */
const SILENCE_MS = 30_000

/** Keeps at most one preview of a model, and only while it could become the next version. */
export class Previews {
  readonly #needs: FollowNeeds
  readonly #hasSeed: boolean
  #held: { preview: Preview; number: number } | undefined
  #cancelDeadline: (() => void) | undefined

  constructor(needs: FollowNeeds, hasSeed: boolean) {
    this.#needs = needs
    this.#hasSeed = hasSeed
    // One that is signed ends when its catch-up does.
    needs.replica.on('stored', () => this.#held?.preview.isSigned || this.drop())
  }

  answer(request: Request<'preview'>, author: string): Answer<'preview'> {
    const { clock, tasks, noticeboard, replica } = this.#needs
    const { preview: number, from, pieces, abandoned } = request
    const held = this.#held?.preview.isDropped ? undefined : this.#held
    const subject = noticeboard.roleOf(author) === 'writer' && this.#subjectOf(request)
    if (!subject || replica.isHalted || (held && (held.preview.author !== author || held.preview.isSigned)))
      return { wanted: false }
    if (abandoned || (held?.number !== number && from > 0)) {
      if (held?.number === number) this.drop()
      return { wanted: false }
    }
    if (held?.number !== number) {
      this.drop()
      this.#held = { preview: new Preview(this.#needs, subject, author), number }
      tasks.spawn(this.#held.preview.ended)
    }
    const { preview } = this.#held as { preview: Preview }
    preview.extend(from, pieces)
    this.#cancelDeadline?.()
    this.#cancelDeadline = clock.after(SILENCE_MS, () => preview.drop(), { idle: true })
    return { wanted: !preview.isDropped }
  }

  /** Sees the preview through if it is that version's, and else has it give its room back. Call `drop` afterwards. */
  complete(version: VersionRecord, adoption: Adoption): Promise<Previewed | undefined> | undefined {
    this.#cancelDeadline?.()
    return this.#held?.preview.complete(version, adoption)
  }

  /** With `signedOnly`, a preview of a later version stays. */
  drop({ signedOnly } = { signedOnly: false }): void {
    if (!this.#held || (signedOnly && !this.#held.preview.isSigned)) return
    this.#cancelDeadline?.()
    this.#held.preview.drop()
    this.#held = undefined
  }

  /** Nothing, unless the version would be the next to go live here. A seed may spare a first one most of its pieces. */
  #subjectOf({ parent, whole }: Request<'preview'>): Subject | undefined {
    const { serving, replica } = this.#needs
    const { current, headRef } = replica
    if (serving.isApart || (headRef?.id ?? null) !== parent) return undefined
    if (whole) return headRef || !this.#hasSeed ? whole : undefined
    return current && { layout: current.version.layout, modelBytes: current.version.modelBytes, base: current }
  }
}
