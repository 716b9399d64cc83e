import { toWeightSyncError } from '../../errors.js'
import { isRule } from '../../history/records/rules.js'
import { briefly } from '../runtime/waiting.js'
import type { Link } from './link.js'
import type { MeshNeeds } from './mesh.js'
import { type Answer, MAX_KEYS, type Request } from './messages.js'
import type { Requests } from './requests.js'

const COMPARE_MS = 4000
/** What changes within this is told together. */
const TELL_MS = 2
const GOODBYE_MS = 20_000
/** A card and a rule need the roster, and a report its card. */
const POSTING_ORDER = ['roster', 'dismissal', 'card', 'deletion', 'channel', 'policy', 'report']

interface NoticeSyncNeeds extends MeshNeeds {
  requests: Requests
}

/** Keeps the noticeboard in step with the neighbours': quickly by telling them what is new, and surely by comparing with each. */
export class NoticeSync {
  readonly #needs: NoticeSyncNeeds
  readonly #comparing = new Map<Link, Promise<void>>()
  /** Keys with their counters. Many neighbours tell of the same at once, and one is asked. */
  readonly #fetching = new Set<string>()
  #told = 0

  constructor(needs: NoticeSyncNeeds) {
    this.#needs = needs
    const { tasks, changes, noticeboard, links, requests } = needs
    const telling = tasks.job(() => {
      const { cursor, changed } = this.answerSync({ since: this.#told })
      this.#told = cursor
      for (const { peer } of links.all()) tasks.spawn(requests.ask(peer, 'news', { changed }).catch(() => {}))
    })
    noticeboard.on('notice', ({ type }) => {
      // Notices that were passed over, for want of this roster, may be good now.
      if (type === 'roster') for (const link of links.all()) link.cursor = 0
      telling.within(TELL_MS)
      changes.notify()
    })
    tasks.every(
      () => COMPARE_MS,
      () => {
        for (const link of links.all()) if (!this.#comparing.has(link)) void this.compare(link)
        noticeboard.forgetAbsent()
        // Members go offline by the mere passing of time.
        changes.notify()
      },
    )
  }

  answerSync({ since }: Request<'sync'>): Answer<'sync'> {
    const { cursor, changed } = this.#needs.noticeboard.changedSince(since)
    return { cursor, changed: changed.filter(([key]) => this.#isWorthOffering(key)), degree: this.#needs.links.size }
  }

  answerNotices({ keys }: Request<'notices'>): Answer<'notices'> {
    return { notices: [...new Set(keys)].flatMap((key) => this.#needs.noticeboard.get(key) ?? []) }
  }

  /** What it fails to fetch, the next comparison does. */
  answerNews({ changed }: Request<'news'>, from: string): void {
    const fresh = changed.filter((entry) => !this.#fetching.has(String(entry)))
    for (const entry of fresh) this.#fetching.add(String(entry))
    const ended = (): void => fresh.forEach((entry) => void this.#fetching.delete(String(entry)))
    this.#needs.tasks.spawn(this.#fetch(from, fresh).then(ended, ended))
  }

  /** It waits only for neighbours that answer soon. */
  compareAll(): Promise<unknown> {
    const { clock, links } = this.#needs
    return briefly(clock, COMPARE_MS, Promise.all(links.all().map((link) => this.compare(link))))
  }

  /** Takes what the neighbour's noticeboard has gained since last time. It never rejects. */
  compare(link: Link): Promise<void> {
    const comparison = (this.#comparing.get(link) ?? Promise.resolve())
      .then(() => this.#pull(link))
      .catch((error: unknown) => {
        if (!toWeightSyncError(error).retryable) this.#needs.problems.report(error, { peer: link.peer })
      })
      .finally(() => this.#comparing.get(link) === comparison && this.#comparing.delete(link))
    this.#comparing.set(link, comparison)
    this.#needs.tasks.spawn(comparison)
    return comparison
  }

  async #pull(link: Link): Promise<void> {
    const { links, requests } = this.#needs
    const { peer, cursor: since } = link
    const { rosters } = this.#needs.authority
    if (links.get(peer) !== link) return
    const { cursor, changed, degree } = await requests.ask(peer, 'sync', { since })
    link.degree = degree
    await this.#fetch(peer, changed)
    // A cursor that was set back meanwhile stays so, also one that was at the start when a roster came.
    if (link.cursor === since && this.#needs.authority.rosters === rosters) link.cursor = cursor
  }

  async #fetch(peer: string, changed: [string, number][]): Promise<void> {
    const { links, requests, noticeboard, problems } = this.#needs
    const keys = this.#keysToFetch(changed)
    for (let start = 0; start < keys.length; start += MAX_KEYS) {
      if (!links.has(peer)) return
      const { notices } = await requests.ask(peer, 'notices', { keys: keys.slice(start, start + MAX_KEYS) })
      for (const { record, age } of notices)
        await noticeboard.post(record, { age, via: peer }).catch((error) => problems.report(error, { peer }))
    }
  }

  #keysToFetch(changed: [string, number][]): string[] {
    const { noticeboard } = this.#needs
    const typeOf = (key: string): string => key.split('/', 1)[0]
    const rank = (key: string): number => POSTING_ORDER.indexOf(typeOf(key))
    // Two writers can give a rule the same counter.
    const isNews = ([key, counter]: [string, number]): boolean =>
      rank(key) >= 0 && counter + Number(isRule({ type: typeOf(key) })) > (noticeboard.get(key)?.record.counter ?? -1)
    const keys = changed.filter(isNews).map(([key]) => key)
    // A member that this node has forgotten, or was never offered, may be back with the same card.
    const cards = keys.map((key) => key.replace(/^report\//, 'card/')).filter((key) => !noticeboard.get(key))
    return [...new Set([...keys, ...cards])].sort((a, b) => rank(a) - rank(b))
  }

  /**
   * An ephemeral member that is away is not passed on, but for its goodbye. Noticeboards forget it at different
   * moments, and would else hand it back to one another for ever.
   */
  #isWorthOffering(key: string): boolean {
    const { noticeboard, clock } = this.#needs
    const member = noticeboard.members.get(/^(?:card|report)\/(.*)/.exec(key)?.[1] ?? '')
    if (!member?.card.ephemeral || noticeboard.isOnline(member)) return true
    return member.report?.next === 0 && clock.now() - member.reportedAt < GOODBYE_MS
  }
}
