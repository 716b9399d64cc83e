import { hasCode, WeightSyncError } from '../../errors.js'
import type { Authority } from '../../history/records/authority.js'
import type { RosterRecord } from '../../history/records/member-records.js'
import { nameOf, refOf, type VersionRecord, type VersionRef } from '../../history/records/model-records.js'
import { idOf } from '../../history/records/record.js'
import { isRule, keyOfRule, type Rule } from '../../history/records/rules.js'
import type { Deletions } from '../members/deletions.js'
import type { Noticeboard } from '../members/noticeboard.js'
import { checkNotice } from '../members/notices.js'
import { eachAtOnce, type Objects, slotOf } from './objects.js'
import { type Place, placeOf, Shelf } from './shelf.js'

const ENTRY_KEY = /^(head|roster|rule)-([0-9a-f]{32})-(\d{1,16})-(\d{1,16})-([0-9a-f]{64})$/
/** The one before the best stays, so that a listing which runs beside a change finds at least one. */
const KEPT_HEADS = 2

export type Decision = RosterRecord | Rule

/** An object of the index. A head's is empty, and `seq` is a decision's counter. */
interface Entry extends Place, VersionRef {
  kind: string
  key: string
}

export interface CatalogueNeeds {
  objects: Objects
  authority: Authority
  noticeboard: Noticeboard
  deletions: Deletions
}

function entryOf(record: VersionRecord | Decision): Entry {
  const [kind, { slot, after }, seq] =
    record.type === 'version'
      ? ['head', placeOf(record), record.seq]
      : isRule(record)
        ? ['rule', { slot: slotOf(keyOfRule(record)), after: 0 }, record.counter]
        : ['roster', { slot: slotOf(''), after: 0 }, record.counter]
  const id = idOf(record)
  return { kind, slot, after, seq, id, key: `${kind}-${slot}-${after}-${seq}-${id}` }
}

const bestFirst = (a: Entry, b: Entry): number => b.seq - a.seq || (a.id < b.id ? -1 : 1)

/**
 * An archive's index: its heads, rosters and rules, which one listing shows. Entries are only added and removed, never
 * changed, so writers cannot undo each other's. Decisions go to the noticeboard, as those of a member do.
 */
export class Catalogue {
  /** What the last reading had to pass over. */
  faults: WeightSyncError[] = []
  readonly #needs: CatalogueNeeds
  #entries = new Map<string, Entry>()
  /** By key, the checked records of each model's best head and of the cut-off ones before it. */
  #heads = new Map<string, VersionRecord>()
  /** The keys of entries that could not be read. */
  #unread = new Set<string>()

  constructor(needs: CatalogueNeeds) {
    this.#needs = needs
  }

  get isEmpty(): boolean {
    return this.#entries.size === 0
  }

  /** For each model, the best that may be a head here. */
  heads(): Map<string, VersionRecord> {
    const usable = [...this.#heads.values()].filter((head) => this.#isUsable(head))
    return new Map(
      usable.sort((a, b) => a.seq - b.seq || (idOf(a) < idOf(b) ? 1 : -1)).map((head) => [head.model, head]),
    )
  }

  /** Whether it names a head of the model whose record is missing or damaged. */
  hasUnreadHead(model: string): boolean {
    return this.#headEntries(slotOf(model)).some(({ key }) => this.#unread.has(key))
  }

  has(record: VersionRecord | Decision): boolean {
    return this.#entries.has(entryOf(record).key)
  }

  /** The decisions that hold on this node. */
  standing(): Decision[] {
    const { authority, noticeboard, deletions } = this.#needs
    const rules = [...noticeboard.rules.values()].filter((rule) => rule.type !== 'channel' || !deletions.covers(rule))
    return [...authority.rosters, ...rules]
  }

  async read(): Promise<void> {
    const entries = (await this.#needs.objects.list('index')).flatMap(({ key }): Entry[] => {
      const [, kind, slot, after, seq, id] = ENTRY_KEY.exec(key) ?? []
      return kind ? [{ key, kind, slot, after: Number(after), seq: Number(seq), id }] : []
    })
    const [faults, unread, heads] = [new Map<string, WeightSyncError>(), new Set<string>(), new Map()]
    const passOver = (entry: Entry, error: WeightSyncError): void => {
      unread.add(entry.key)
      faults.set(entry.key, faults.get(entry.key) ?? error)
    }
    const known = new Map(this.standing().map((decision) => [entryOf(decision).slot, entryOf(decision)]))
    const isNews = ({ kind, slot, seq, key }: Entry): boolean =>
      key !== known.get(slot)?.key && (kind === 'roster' || seq >= (known.get(slot)?.seq ?? 0))
    for (const kind of ['roster', 'rule'])
      await eachAtOnce(
        entries.filter((entry) => entry.kind === kind && isNews(entry)),
        (entry) =>
          this.#post(entry).catch((error) =>
            hasCode(error, 'damaged') ? passOver(entry, error) : Promise.reject(error),
          ),
      )

    const deleted = this.#deletedBelow()
    const bySlot = new Map<string, Entry[]>()
    for (const entry of entries.sort(bestFirst))
      if (entry.kind === 'head' && entry.after >= (deleted.get(entry.slot) ?? 0))
        bySlot.set(entry.slot, [...(bySlot.get(entry.slot) ?? []), entry])
    await eachAtOnce(bySlot.values(), async (candidates) => {
      for (const entry of candidates) {
        const shelf = new Shelf(this.#needs, entry, (error) => passOver(entry, error))
        const head = this.#heads.get(entry.key) ?? (await shelf.version(entry))
        if (head?.after !== entry.after) passOver(entry, shelf.lack(entry))
        else if (this.#isUsable(heads.set(entry.key, head).get(entry.key))) return
        else faults.set(entry.key, cutOff(head))
      }
    })
    this.#entries = new Map(entries.map((entry) => [entry.key, entry]))
    this.#heads = heads
    this.#unread = unread
    this.faults = [...faults.values()]
  }

  /** For a head, once its shelf has all that it needs. */
  async add(record: VersionRecord | Decision): Promise<void> {
    const entry = entryOf(record)
    if (this.#entries.has(entry.key) && !this.#unread.has(entry.key)) return
    await this.#needs.objects.put(`index/${entry.key}`, record.type === 'version' ? new Uint8Array() : record)
    this.#entries.set(entry.key, entry)
    this.#unread.delete(entry.key)
    if (record.type === 'version') this.#heads.set(entry.key, record)
  }

  /** Removes the model's heads that are old or cut off, and gives those that stay, from the best down. */
  async trimHeads(best: VersionRecord): Promise<VersionRef[]> {
    const own = entryOf(best)
    const all = this.#headEntries(own.slot).filter(({ after }) => after === own.after)
    const isCutOff = ({ key }: Entry): boolean => this.#heads.has(key) && !this.#isUsable(this.#heads.get(key))
    const below = all.filter((entry) => entry.key !== own.key && bestFirst(own, entry) < 0 && !isCutOff(entry))
    await this.#remove([...all.filter(isCutOff), ...below.slice(KEPT_HEADS - 1)])
    return [refOf(best), ...below.slice(0, KEPT_HEADS - 1)]
  }

  /** Removes the decisions that no longer hold, where those that replace them are here. */
  trimDecisions(): Promise<void> {
    const standing = this.standing().map(entryOf)
    const [keys, counters] = [
      new Set(standing.map(({ key }) => key)),
      new Map(standing.map((each) => [each.slot, each.seq])),
    ]
    const awaited = new Set(standing.flatMap(({ key, slot }) => (this.#entries.has(key) ? [] : slot)))
    const isSpent = ({ kind, key, slot, seq }: Entry): boolean =>
      kind !== 'head' &&
      !keys.has(key) &&
      !awaited.has(slot) &&
      (!this.#unread.has(key) || seq < (counters.get(slot) ?? 0))
    return this.#remove([...this.#entries.values()].filter(isSpent))
  }

  hasDeletedHead({ model, counter }: Rule): boolean {
    return this.#headEntries(slotOf(model)).some(({ after }) => after < counter)
  }

  removeDeletedHeads({ model, counter }: Rule): Promise<void> {
    return this.#remove(this.#headEntries(slotOf(model)).filter(({ after }) => after < counter))
  }

  #isUsable(head: VersionRecord | undefined): boolean {
    return head !== undefined && this.#needs.authority.mayBeHead(head) && !this.#needs.deletions.covers(head)
  }

  #headEntries(slot: string): Entry[] {
    return [...this.#entries.values()].filter((entry) => entry.kind === 'head' && entry.slot === slot).sort(bestFirst)
  }

  #deletedBelow(): Map<string, number> {
    const deletions = [...this.#needs.noticeboard.rules.values()].filter(({ type }) => type === 'deletion')
    return new Map(deletions.map(({ model, counter }) => [slotOf(model), counter]))
  }

  #post({ key }: Entry): Promise<unknown> {
    return this.#needs.objects.record(`index/${key}`, async (json) => {
      const notice = checkNotice(json)
      if ((notice.type === 'roster' || isRule(notice)) && entryOf(notice).key === key)
        return this.#needs.noticeboard.post(notice)
      throw new WeightSyncError('bad_record', 'It holds another record.')
    })
  }

  async #remove(entries: readonly Entry[]): Promise<void> {
    await this.#needs.objects.remove(entries.map(({ key }) => `index/${key}`))
    for (const { key } of entries) for (const table of [this.#entries, this.#heads]) table.delete(key)
  }
}

function cutOff(head: VersionRecord): WeightSyncError {
  const message = `The archive's ${nameOf(head)} is refused, since its author is no longer a writer.`
  return new WeightSyncError('revoked', `${message} A writer with this archive replaces it with its own head.`)
}
