import { toWeightSyncError } from '../../errors.js'
import { parseStrictJson } from '../../framing/strict-json.js'
import {
  type CardRecord,
  MAX_ADDRESSES,
  type Position,
  type ReportRecord,
} from '../../history/records/member-records.js'
import type { Gossip } from '../../streams/gossip.js'
import type { Core } from '../core.js'
import type { Board, Notice } from '../members/directory.js'
import { isDoubted } from '../members/member.js'
import { Chore } from '../runtime/waiting.js'
import type { Link } from './link.js'
import { MAX_KEYS } from './messages.js'
import type { Exchange } from './requests.js'

const COMPARE_MS = { least: 4000, perMember: 150 }
/** Reports slow down as the mesh grows, since each one reaches every member. */
const HEARTBEAT_MS = { least: 5000, perMember: 1000 }
const REPORT_GAP_MS = { least: 50, perMember: 30, allNeighbours: 1000 }
const GOODBYE_MS = 20_000
/** A card needs the roster, and a report its card. */
const POSTING_ORDER = ['roster', 'card', 'policy', 'report']

export interface Self {
  addresses(): string[]
  positions(): Position[]
  ephemeral: boolean
}

/** Tells the mesh about this node, and keeps the board in step: by gossip, and by comparing with each neighbour. */
export class Presence {
  readonly #core: Core
  readonly #board: Board
  readonly #exchange: Exchange
  readonly #gossip: Gossip
  readonly #self: Self
  readonly #reporting: Chore
  readonly #comparing = new Map<Link, Promise<void>>()
  #card: CardRecord | undefined
  #counter = 0
  #reportedAt = -Infinity
  #stopping = false

  constructor(core: Core, board: Board, exchange: Exchange, gossip: Gossip, self: Self) {
    this.#core = core
    this.#board = board
    this.#exchange = exchange
    this.#gossip = gossip
    this.#self = self
    this.#reporting = new Chore(core, () => this.report())
    exchange.handle('sync', ({ since }) => {
      const { cursor, changed } = board.changedSince(since)
      return {
        body: { cursor, changed: changed.filter(([key]) => this.#isWorthOffering(key)), degree: exchange.links.size },
      }
    })
    exchange.handle('notices', ({ keys }) => ({ body: { notices: keys.flatMap((key) => board.get(key) ?? []) } }))
    const comparison: Chore = new Chore(core, async () => {
      comparison.within(Math.max(COMPARE_MS.least, COMPARE_MS.perMember * board.members.size))
      for (const link of exchange.links.values()) if (!this.#comparing.has(link)) void this.compare(link)
      board.forgetAbsent()
      // Members go offline by the mere passing of time.
      core.changes.notify()
    })
    comparison.within(COMPARE_MS.least)
  }

  /** Greater than any that this peer has used, even before a restart with the clock set back. */
  nextCounter(): number {
    this.#counter = Math.max(this.#counter + 1, Date.now())
    return this.#counter
  }

  /** This node's card, made again if its addresses have changed. */
  async card(): Promise<CardRecord> {
    const addresses = this.#self.addresses().slice(0, MAX_ADDRESSES)
    if (this.#card && String(this.#card.addresses) === String(addresses)) return this.#card
    const card = await this.#core.signer.sign<CardRecord>({
      type: 'card',
      counter: this.nextCounter(),
      credential: this.#core.credential,
      addresses,
      ephemeral: this.#self.ephemeral,
      models: this.#core.options.models ?? null,
    })
    this.#card = card
    await this.spread(card)
    return card
  }

  async spread(notice: Notice): Promise<void> {
    await this.#board.post(notice)
    this.#gossip.publish(Buffer.from(JSON.stringify(notice)))
  }

  /** Asks for a report soon. Neighbours hear of heads directly, so there is no hurry when there are only those. */
  changed(): void {
    const { members } = this.#board
    const beyond = this.#board
      .others()
      .some((member) => !this.#exchange.links.has(member.peer) && this.#board.isOnline(member))
    const gap = beyond
      ? Math.max(REPORT_GAP_MS.least, REPORT_GAP_MS.perMember * members.size)
      : REPORT_GAP_MS.allNeighbours
    this.#reporting.within(Math.max(beyond ? 5 : REPORT_GAP_MS.least, this.#reportedAt + gap - performance.now()))
  }

  /** Once one report has said that the node stops, so does any that was due just then. */
  async report(stopping = false): Promise<void> {
    this.#stopping ||= stopping
    await this.card()
    const online = this.#board.others().filter((member) => this.#board.isOnline(member)).length
    const next = this.#stopping ? 0 : Math.max(HEARTBEAT_MS.least, HEARTBEAT_MS.perMember * online)
    this.#reportedAt = performance.now()
    if (!this.#stopping) this.#reporting.within(next)
    const body = {
      type: 'report',
      counter: this.nextCounter(),
      next,
      positions: this.#self.positions(),
      lost: this.#board.lost(),
    } as const
    await this.spread(await this.#core.signer.sign<ReportRecord>(body))
  }

  /** For gossip: whether the message should be passed on. */
  async hear(bytes: Uint8Array, via: string): Promise<boolean> {
    try {
      return (await this.#post(parseStrictJson(bytes, 'A notice'), { via })) !== 'old'
    } catch (error) {
      this.#core.report(error, { peer: via })
      return false
    }
  }

  /** Takes what the neighbour's board has gained since last time. It never rejects. */
  compare(link: Link): Promise<void> {
    const comparison = (this.#comparing.get(link) ?? Promise.resolve())
      .then(() => this.#pull(link))
      .catch((error: unknown) => {
        if (!toWeightSyncError(error).retryable) this.#core.report(error, { peer: link.peer })
      })
      .finally(() => this.#comparing.get(link) === comparison && this.#comparing.delete(link))
    this.#comparing.set(link, comparison)
    this.#core.spawn(comparison)
    return comparison
  }

  async #pull(link: Link): Promise<void> {
    if (this.#exchange.links.get(link.peer) !== link) return
    const { cursor, changed, degree } = (await this.#exchange.request(link.peer, 'sync', { since: link.cursor })).body
    link.degree = degree
    const keys = this.#keysToFetch(changed)
    for (let start = 0; start < keys.length; start += MAX_KEYS) {
      const { notices } = (
        await this.#exchange.request(link.peer, 'notices', { keys: keys.slice(start, start + MAX_KEYS) })
      ).body
      for (const { record, age } of notices) {
        const outcome = await this.#post(record, { age, via: link.peer }).catch((error: unknown) =>
          this.#core.report(error, { peer: link.peer }),
        )
        // Gossip loses what is sent just after connecting, which is when a newcomer speaks.
        const { type, author } = record as Notice
        if (outcome === 'news' && (author === link.peer || type === 'roster' || type === 'policy')) {
          this.#gossip.publish(Buffer.from(JSON.stringify(record)))
        }
      }
    }
    link.cursor = cursor
  }

  #keysToFetch(changed: [string, number][]): string[] {
    const rank = (key: string): number => POSTING_ORDER.indexOf(key.split('/', 1)[0])
    // Two writers can give a policy the same counter.
    const isNews = ([key, counter]: [string, number]): boolean =>
      rank(key) >= 0 && counter + (key.startsWith('policy/') ? 1 : 0) > (this.#board.get(key)?.record.counter ?? -1)
    const keys = changed.filter(isNews).map(([key]) => key)
    // A member that this node has forgotten, or was never offered, may be back with the same card.
    const cards = keys.map((key) => key.replace(/^report\//, 'card/')).filter((key) => !this.#board.get(key))
    return [...new Set([...keys, ...cards])].sort((a, b) => rank(a) - rank(b))
  }

  /**
   * A member that keeps no key and is away is not passed on, but for its goodbye. Boards forget it at different
   * moments, and would else hand it back to one another for ever.
   */
  #isWorthOffering(key: string): boolean {
    const member = this.#board.members.get(/^(?:card|report)\/(.*)/.exec(key)?.[1] ?? '')
    if (!member?.card.ephemeral || this.#board.isOnline(member)) return true
    return member.report?.next === 0 && performance.now() - member.reportedAt < GOODBYE_MS
  }

  async #post(value: unknown, arrival: { age?: number; via: string }): ReturnType<Board['post']> {
    const outcome = await this.#board.post(value, arrival)
    const { type, author, counter } = value as Notice
    if (outcome === 'news' && author === this.#core.peer && (type === 'card' || type === 'report')) {
      this.#counter = Math.max(this.#counter, counter)
      this.#card = undefined
      this.#reporting.now()
    }
    // A report is how a member shows that it is still there, when another says that it has lost it.
    const own = this.#board.members.get(this.#core.peer)
    if (own && isDoubted(own)) this.changed()
    return outcome
  }
}
