import type { DeletionRecord } from '../../history/records/rules.js'
import type { Noticeboard } from './noticeboard.js'

/** The models that the writers have deleted. */
export class Deletions {
  readonly #noticeboard: Noticeboard

  constructor(noticeboard: Noticeboard) {
    this.#noticeboard = noticeboard
  }

  of(model: string): DeletionRecord | undefined {
    return this.#noticeboard.rule('deletion', model)
  }

  /** A version or a channel that was signed without knowing of the last deletion is deleted, however late it turns up. */
  covers({ model, after }: { model: string; after: number }): boolean {
    return after < (this.of(model)?.counter ?? 0)
  }
}
