import { quote, WeightSyncError } from '../../errors.js'
import { type DismissalRecord, MAX_MEMBERS } from '../../history/records/member-records.js'
import { JobQueue } from '../../job-queue.js'
import type { Forgotten } from '../api.js'
import { parsePeer } from './addresses.js'
import { isCalled, type Member } from './member.js'
import type { Members } from './members.js'
import { isNodeName } from './names.js'

interface DismisserNeeds extends Members {
  nextCounter(): number
  /** Reads the neighbours' notices. */
  hearAll(): Promise<unknown>
}

/** Has the whole mesh forget members that are offline. */
export class Dismisser {
  readonly #needs: DismisserNeeds
  readonly #queue = new JobQueue()

  constructor(needs: DismisserNeeds) {
    this.#needs = needs
  }

  forget(whom: string | { offline: number }): Promise<Forgotten[]> {
    const { identity, signer, noticeboard, rules, nextCounter, hearAll } = this.#needs
    return this.#queue.run(async () => {
      await hearAll()
      identity.requireRole('writer', 'have members forgotten')
      const chosen = typeof whom === 'string' ? this.#called(whom.trim()) : this.#offlineFor(whom.offline)
      if (chosen.length === 0) return []
      const { counter = 0, cards = [] } = noticeboard.dismissal ?? {}
      const newest = new Map([...cards, ...chosen.map(({ peer, card }) => [peer, card.counter] as const)])
      const body = { counter: Math.max(counter + 1, nextCounter()), cards: [...newest].slice(-MAX_MEMBERS) }
      await rules.enact(
        await signer.sign<DismissalRecord>({ type: 'dismissal', ...body, credential: identity.credential }),
      )
      return chosen.map(({ peer, card }) => ({ peer, name: card.name }))
    })
  }

  #offlineFor(ms: number): Member[] {
    const { authority, noticeboard } = this.#needs
    if (!(typeof ms === 'number' && ms >= 0))
      throw new WeightSyncError('bad_argument', '`offline` must be a number of milliseconds.')
    return noticeboard
      .withVanished()
      .filter(
        (each) => each.peer !== authority.mesh && !noticeboard.isOnline(each) && noticeboard.absenceOf(each) >= ms,
      )
  }

  #called(given: string): Member[] {
    const { authority, noticeboard } = this.#needs
    const text = isNodeName(given) ? given : parsePeer(given)
    const isMeant = (member: Member): boolean => isCalled(member, text)
    const [offline, any] = [this.#offlineFor(0).filter(isMeant), noticeboard.others().find(isMeant)]
    if (offline.length > 0) return offline
    if (!any)
      throw new WeightSyncError(
        'not_found',
        `No other member has the id or name ${quote(text)}. \`status\` lists them.`,
      )
    const why =
      any.peer === authority.mesh ? 'is the owner, who is never forgotten.' : 'is online. Stop it, or revoke it.'
    throw new WeightSyncError('forbidden', `${quote(text)} ${why}`)
  }
}
