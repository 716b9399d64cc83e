import { idOf } from '../../history/records/record.js'
import type { DeletionRecord } from '../../history/records/rules.js'
import type { Members } from '../members/members.js'
import type { Archive } from './archive.js'
import type { Decision } from './catalogue.js'
import { Errand, type Work } from './errand.js'
import { eachAtOnce, slotOf } from './objects.js'
import { SHELF_KEY } from './stock.js'

/** A writer that had not heard of a deletion may have gone on copying, and died before it wrote a head. */
const PURGE_AGAIN_MS = 3_600_000

/** Copies rosters, deletions and policies, and removes deleted models. A channel waits for its version, in copier.ts. */
export class DecisionCopier implements Work {
  readonly name = 'decisions'
  readonly errand: Errand
  readonly #needs: Members & { archive: Archive }
  /** By the deletion's id. */
  #purgedAt = new Map<string, number>()

  constructor(needs: Members & { archive: Archive }) {
    this.#needs = needs
    this.errand = new Errand(needs, this)
    needs.archive.on('looked', () => this.errand.soon())
    needs.noticeboard.on('notice', ({ type }) => type !== 'card' && type !== 'report' && this.errand.soon())
  }

  isOwed(): boolean {
    const { catalogue } = this.#needs.archive
    return this.#lacking().length > 0 || this.#deletions().some((deletion) => catalogue.hasDeletedHead(deletion))
  }

  dueAt(): number {
    return this.isOwed() ? -Infinity : Math.min(...this.#deletions().map((deletion) => this.#purgeDueAt(deletion)))
  }

  /** For a copy that was still under way when its model was deleted. */
  purgeAgain(deletion: DeletionRecord): void {
    this.#purgedAt.delete(idOf(deletion))
    this.errand.soon()
  }

  async pass(isLast: boolean): Promise<void> {
    const { clock, archive } = this.#needs
    await archive.look()
    const lacking = this.#lacking()
    await archive.change(async (catalogue) => {
      // A rule may rest on a roster.
      for (const roster of lacking.filter(({ type }) => type === 'roster')) await catalogue.add(roster)
      await eachAtOnce(lacking, (decision) => catalogue.add(decision))
      await catalogue.trimDecisions()
    })
    const standing = new Set(this.#deletions().map(idOf))
    this.#purgedAt = new Map([...this.#purgedAt].filter(([id]) => standing.has(id)))
    for (const deletion of this.#deletions()) {
      const isOwed = lacking.includes(deletion) || archive.catalogue.hasDeletedHead(deletion)
      const isDue = !isLast && clock.now() >= this.#purgeDueAt(deletion)
      // Without the deletion there, a reader would find a model that is only damaged.
      if ((isOwed || isDue) && archive.catalogue.has(deletion)) await this.#purge(deletion)
    }
  }

  #deletions(): DeletionRecord[] {
    return [...this.#needs.noticeboard.rules.values()].filter((rule) => rule.type === 'deletion')
  }

  #lacking(): Decision[] {
    const { catalogue } = this.#needs.archive
    return catalogue.standing().filter((decision) => decision.type !== 'channel' && !catalogue.has(decision))
  }

  #purgeDueAt(deletion: DeletionRecord): number {
    return (this.#purgedAt.get(idOf(deletion)) ?? -Infinity) + PURGE_AGAIN_MS
  }

  /** The heads go last, so that after a break they still call for it. */
  async #purge(deletion: DeletionRecord): Promise<void> {
    const { clock, archive } = this.#needs
    const folder = `models/${slotOf(deletion.model)}`
    const isDeleted = (key: string): boolean => {
      const [, after, rest = ''] = /^(\d+)\/(.*)$/.exec(key) ?? []
      return Number(after) < deletion.counter && SHELF_KEY.test(rest)
    }
    this.#purgedAt.set(idOf(deletion), clock.now())
    try {
      const keys = (await archive.objects.list(folder)).map(({ key }) => key).filter(isDeleted)
      await archive.objects.remove(keys.map((key) => `${folder}/${key}`))
      await archive.change((catalogue) => catalogue.removeDeletedHeads(deletion))
    } catch (error) {
      this.#purgedAt.delete(idOf(deletion))
      throw error
    }
  }
}
