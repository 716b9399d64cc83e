import type { Cut, Streaming } from '../../history/content/write-payload.js'
import type { PieceRef } from '../../history/records/model-records.js'
import { idOf } from '../../history/records/record.js'
import type { Link } from '../mesh/link.js'
import { MAX_KEYS, type Request } from '../mesh/messages.js'
import type { Holding } from '../replica/holding.js'

/** A sparse delta is cut into at most so many more pieces. Each costs both sides a file. */
const SHARES = 16

/** The least that a piece of a delta has when it is cut short for a preview's sake. A smaller model has no previews. */
export const PREVIEW_GRAIN: Cut = { covering: 32 * 2 ** 20, bytes: 128 * 1024 }

type Facts = Pick<Request<'preview'>, 'model' | 'parent' | 'whole' | 'preview'>

interface PreviewSenderNeeds extends Holding {
  previewGrain: Cut
}

/** A version that is being made. */
export class SentPreview implements Streaming {
  readonly cutAt: Cut
  readonly #needs: PreviewSenderNeeds
  readonly #facts: Facts
  readonly #pieces: PieceRef[] = []
  readonly #listeners = new Map<Link, { told: number; isBusy: boolean }>()
  #state: 'open' | 'signed' | 'abandoned' = 'open'

  constructor(needs: PreviewSenderNeeds, modelBytes: number, layout: PieceRef | undefined) {
    const { previewGrain, env, history } = needs
    this.cutAt = { ...previewGrain, covering: Math.max(previewGrain.covering, modelBytes / SHARES) }
    this.#needs = needs
    this.#facts = {
      model: history.model,
      parent: history.head ? idOf(history.head) : null,
      whole: layout ? { layout, modelBytes } : null,
      preview: Math.floor(env.random() * 2 ** 32),
    }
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
      const head = noticeboard.positionOf(link.peer, model)?.head?.id ?? null
      const isReady = head === parent && noticeboard.follows(link.peer, model)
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

/** Tells the neighbours that are up to date of a version's pieces while it is being made. follow/previews.ts hears it. */
export class PreviewSender {
  readonly #needs: PreviewSenderNeeds

  constructor(needs: PreviewSenderNeeds) {
    this.#needs = needs
  }

  /**
   * Of the version after the head: a delta, or with the piece of its `layout` a whole copy. Nothing for a small model.
   * Where pieces are cut must not depend on who is listening.
   */
  begin(modelBytes: number, layout?: PieceRef): SentPreview | undefined {
    return modelBytes > this.#needs.previewGrain.covering ? new SentPreview(this.#needs, modelBytes, layout) : undefined
  }
}
