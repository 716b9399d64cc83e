import type { Streaming } from '../../history/content/write-payload.js'
import type { PieceRef, VersionRecord } from '../../history/records/model-records.js'
import { idOf } from '../../history/records/record.js'
import type { Link } from '../mesh/link.js'
import { MAX_KEYS } from '../mesh/messages.js'
import type { Holding } from '../replica/holding.js'

/** A sparse delta is cut into at most so many more pieces. Each costs both sides a file. */
const SHARES = 16

/** The least of a model that a piece covers, and of its own size, when it is cut short for a draft's sake. */
export interface DraftGrain {
  covering: number
  bytes: number
}

export const DRAFT_GRAIN: DraftGrain = { covering: 96 * 2 ** 20, bytes: 32 * 1024 }

interface DraftSenderNeeds extends Holding {
  draftGrain: DraftGrain
}

/** A delta that is being made. */
class SentDraft implements Streaming {
  readonly cutAt: DraftGrain
  readonly #needs: DraftSenderNeeds
  readonly #facts: { model: string; parent: string; draft: number }
  readonly #stored: PieceRef[] = []
  readonly #listeners = new Map<Link, { told: number; isBusy: boolean }>()
  #storing = Promise.resolve()
  #state: 'open' | 'signed' | 'abandoned' = 'open'

  constructor(needs: DraftSenderNeeds, parent: VersionRecord) {
    const { draftGrain, env } = needs
    this.cutAt = { ...draftGrain, covering: Math.max(draftGrain.covering, parent.modelBytes / SHARES) }
    this.#needs = needs
    this.#facts = { model: parent.model, parent: idOf(parent), draft: Math.floor(env.random() * 2 ** 32) }
  }

  onPiece(piece: PieceRef): void {
    this.#storing = this.#storing.then(async () => {
      await this.#needs.pieces.settled(piece.hash)
      this.#stored.push(piece)
      this.#tellAll()
    })
  }

  end(isSigned: boolean): void {
    this.#state = isSigned ? 'signed' : 'abandoned'
    this.#tellAll()
  }

  #tellAll(): void {
    const { tasks, links, noticeboard } = this.#needs
    const { model, parent } = this.#facts
    for (const link of this.#state === 'open' ? links.all() : []) {
      const isReady = noticeboard.positionOf(link.peer, model)?.head?.id === parent
      if (isReady && !this.#listeners.has(link)) this.#listeners.set(link, { told: 0, isBusy: false })
    }
    for (const [link, listener] of this.#listeners) if (!listener.isBusy) tasks.spawn(this.#tell(link, listener))
  }

  /** A neighbour that declines, or cannot be reached, stays busy, and so hears no more of this draft. */
  async #tell({ peer }: Link, listener: { told: number; isBusy: boolean }): Promise<void> {
    listener.isBusy = true
    while (this.#state === 'abandoned' || (this.#state === 'open' && listener.told < this.#stored.length)) {
      const abandoned = this.#state === 'abandoned'
      const pieces = abandoned ? [] : this.#stored.slice(listener.told, listener.told + MAX_KEYS)
      const request = { ...this.#facts, from: listener.told, pieces, abandoned }
      const answer = await this.#needs.requests.ask(peer, 'draft', request).catch(() => undefined)
      if (abandoned || !answer?.wanted) return
      listener.told += pieces.length
    }
    listener.isBusy = false
  }
}

/** Tells the neighbours that are up to date of a delta's pieces while it is being made. follow/drafts.ts hears it. */
export class DraftSender {
  readonly #needs: DraftSenderNeeds

  constructor(needs: DraftSenderNeeds) {
    this.#needs = needs
  }

  /** Nothing for a small model. Where pieces are cut must not depend on who is listening. */
  begin(parent: VersionRecord): SentDraft | undefined {
    return parent.modelBytes > this.#needs.draftGrain.covering ? new SentDraft(this.#needs, parent) : undefined
  }
}
