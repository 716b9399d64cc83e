import type { Streaming } from '../../history/content/write-payload.js'
import type { PieceRef, VersionRecord } from '../../history/records/model-records.js'
import { idOf } from '../../history/records/record.js'
import type { Link } from '../mesh/link.js'
import { MAX_KEYS } from '../mesh/messages.js'
import type { Holding } from '../replica/holding.js'

/** A sparse delta is cut into at most so many more pieces. Each costs both sides a file. */
const SHARES = 16

/** The least of a model that a piece covers, and of its own size, when it is cut short for a preview's sake. */
export interface PreviewGrain {
  covering: number
  bytes: number
}

export const PREVIEW_GRAIN: PreviewGrain = { covering: 32 * 2 ** 20, bytes: 128 * 1024 }

interface PreviewSenderNeeds extends Holding {
  previewGrain: PreviewGrain
}

/** A delta that is being made. */
class SentPreview implements Streaming {
  readonly cutAt: PreviewGrain
  readonly #needs: PreviewSenderNeeds
  readonly #facts: { model: string; parent: string; preview: number }
  readonly #pieces: PieceRef[] = []
  readonly #listeners = new Map<Link, { told: number; isBusy: boolean }>()
  #state: 'open' | 'signed' | 'abandoned' = 'open'

  constructor(needs: PreviewSenderNeeds, parent: VersionRecord) {
    const { previewGrain, env } = needs
    this.cutAt = { ...previewGrain, covering: Math.max(previewGrain.covering, parent.modelBytes / SHARES) }
    this.#needs = needs
    this.#facts = { model: parent.model, parent: idOf(parent), preview: Math.floor(env.random() * 2 ** 32) }
  }

  onPiece(piece: PieceRef): void {
    this.#pieces.push(piece)
    this.#tellAll()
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

  /** A neighbour that declines, or cannot be reached, stays busy, and so hears no more of this preview. */
  async #tell({ peer }: Link, listener: { told: number; isBusy: boolean }): Promise<void> {
    listener.isBusy = true
    while (this.#state === 'abandoned' || (this.#state === 'open' && listener.told < this.#pieces.length)) {
      const abandoned = this.#state === 'abandoned'
      const pieces = abandoned ? [] : this.#pieces.slice(listener.told, listener.told + MAX_KEYS)
      const request = { ...this.#facts, from: listener.told, pieces, abandoned }
      const answer = await this.#needs.requests.ask(peer, 'preview', request).catch(() => undefined)
      if (abandoned || !answer?.wanted) return
      listener.told += pieces.length
    }
    listener.isBusy = false
  }
}

/** Tells the neighbours that are up to date of a delta's pieces while it is being made. follow/previews.ts hears it. */
export class PreviewSender {
  readonly #needs: PreviewSenderNeeds

  constructor(needs: PreviewSenderNeeds) {
    this.#needs = needs
  }

  /** Nothing for a small model. Where pieces are cut must not depend on who is listening. */
  begin(parent: VersionRecord): SentPreview | undefined {
    return parent.modelBytes > this.#needs.previewGrain.covering ? new SentPreview(this.#needs, parent) : undefined
  }
}
