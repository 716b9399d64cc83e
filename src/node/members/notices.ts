import { z } from 'zod'
import { readForm } from '../../history/format-1/records.js'
import {
  type CardRecord,
  cardSchema,
  type DismissalRecord,
  dismissalSchema,
  type ReportRecord,
  type RosterRecord,
  reportSchema,
  rosterSchema,
} from '../../history/records/member-records.js'
import { idOf } from '../../history/records/record.js'
import {
  channelSchema,
  deletionSchema,
  isRule,
  keyOfRule,
  policySchema,
  type Rule,
} from '../../history/records/rules.js'
import type { MemoryPool } from '../../weights/memory/ledger.js'

const noticeSchema = z.discriminatedUnion('type', [
  rosterSchema,
  cardSchema,
  reportSchema,
  dismissalSchema,
  channelSchema,
  deletionSchema,
  policySchema,
])

/** A record that replaces an earlier one, and that every member keeps. */
export type Notice = RosterRecord | CardRecord | ReportRecord | DismissalRecord | Rule

/** `same` means that this very one is kept already. */
export type Novelty = 'news' | 'same' | 'old'

export const checkNotice = (value: unknown): Notice => readForm<Notice>(noticeSchema, value, 'A notice')

export function keyOf(notice: Exclude<Notice, RosterRecord>): string {
  if (notice.type === 'dismissal') return notice.type
  return isRule(notice) ? keyOfRule(notice) : `${notice.type}/${notice.author}`
}

/** The notices that a node keeps, by key and in the order in which they changed. */
export class NoticeTable {
  readonly #pool: MemoryPool
  readonly #notices = new Map<string, { notice: Notice; change: number; release(): void }>()
  #changes = 0

  constructor(pool: MemoryPool) {
    this.#pool = pool
  }

  get(key: string): Notice | undefined {
    return this.#notices.get(key)?.notice
  }

  noveltyOf(notice: Exclude<Notice, RosterRecord>): Novelty {
    const kept = this.get(keyOf(notice))
    if (!kept || notice.counter > kept.counter) return 'news'
    if (notice.counter < kept.counter) return 'old'
    if (notice.signature === kept.signature && idOf(notice) === idOf(kept)) return 'same'
    return isRule(notice) && idOf(notice) > idOf(kept) ? 'news' : 'old'
  }

  /** Another member's notice counts against the memory budget, and may be refused for that. */
  put(key: string, notice: Notice, isCounted: boolean): void {
    const release = isCounted
      ? this.#pool.take(JSON.stringify(notice).length, `The ${notice.type} of ${notice.author}`)
      : () => {}
    this.delete(key)
    this.#notices.set(key, { notice, change: ++this.#changes, release })
  }

  delete(key: string): void {
    this.#notices.get(key)?.release()
    this.#notices.delete(key)
  }

  setRosters(rosters: readonly RosterRecord[]): void {
    for (const key of this.#notices.keys()) if (key.startsWith('roster/')) this.delete(key)
    for (const roster of rosters) this.put(`roster/${idOf(roster)}`, roster, false)
  }

  changedSince(cursor: number): { cursor: number; changed: [string, number][] } {
    const changed = [...this.#notices].filter(([, { change }]) => change > cursor)
    return { cursor: this.#changes, changed: changed.map(([key, { notice }]) => [key, notice.counter]) }
  }
}
