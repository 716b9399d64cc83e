import type { PieceRef } from '../records/model-records.js'
import { bare, isList } from '../records/piece-list.js'

interface List {
  ref: PieceRef
  claims: number
  pieces: readonly PieceRef[] | undefined
}

/** How often each piece is claimed. A claim on a list is one on each of its pieces too, once those are known. */
export class Claims {
  readonly #counts = new Map<string, number>()
  readonly #lists = new Map<string, List>()

  of(hash: string): number {
    return this.#counts.get(hash) ?? 0
  }

  /** The claimed lists whose pieces are not known. */
  get unread(): PieceRef[] {
    return [...this.#lists.values()].flatMap(({ ref, pieces }) => (pieces ? [] : ref))
  }

  /** Gives what ends the claim. */
  add(pieces: readonly PieceRef[]): () => void {
    let claimed = pieces
    this.#count(claimed, 1)
    return () => {
      this.#count(claimed, -1)
      claimed = []
    }
  }

  /** It is remembered for as long as the list is claimed. */
  learn(hash: string, pieces: readonly PieceRef[]): void {
    const list = this.#lists.get(hash)
    if (!list || list.pieces) return
    list.pieces = pieces
    this.#count(pieces, list.claims)
  }

  /** Each list that is known becomes a mere piece, and is followed by those that it names. */
  expand(pieces: readonly PieceRef[]): readonly PieceRef[] {
    if (!pieces.some(isList)) return pieces
    return pieces.flatMap((piece) => {
      const listed = isList(piece) && this.#lists.get(piece.hash)?.pieces
      return listed ? [bare(piece), ...listed] : piece
    })
  }

  #count(pieces: readonly PieceRef[], change: number): void {
    for (const ref of pieces) {
      const count = this.of(ref.hash) + change
      if (count > 0) this.#counts.set(ref.hash, count)
      else this.#counts.delete(ref.hash)
      if (!isList(ref)) continue
      const list = this.#lists.get(ref.hash) ?? { ref, claims: 0, pieces: undefined }
      list.claims += change
      if (list.claims > 0) this.#lists.set(ref.hash, list)
      else this.#lists.delete(ref.hash)
      this.#count(list.pieces ?? [], change)
    }
  }
}
