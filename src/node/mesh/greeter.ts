import { raceSignal } from 'race-signal'
import { hasCode, WeightSyncError } from '../../errors.js'
import { RECORD_FORMAT } from '../../history/records/record.js'
import { peerOfAddress } from '../members/addresses.js'
import { admit, strangerError } from '../members/admission.js'
import type { Noticeboard } from '../members/noticeboard.js'
import { provingRoster, sayHello, upgradeAdvice } from './greeting.js'
import type { Link } from './link.js'
import type { MeshNeeds } from './mesh.js'
import type { Answer, Request } from './messages.js'
import type { Presence } from './presence.js'
import type { Connection } from './transport.js'

const MAX_LINKS = 128

interface GreeterNeeds extends MeshNeeds {
  presence: Presence
}

/** Makes a connection a link, once both sides have shown that they are members, and ends it when one no longer is. */
export class Greeter {
  readonly #needs: GreeterNeeds
  readonly #underWay = new Map<Connection, Promise<Link>>()

  constructor(needs: GreeterNeeds) {
    this.#needs = needs
    const { tasks, noticeboard, links, presence } = needs
    noticeboard.on('notice', ({ type }) => type === 'roster' && this.#dropRevoked())
    presence.on('overtaken', () => {
      for (const { connection } of links.all()) if (connection) tasks.spawn(this.#greetAnew(connection).catch(() => {}))
    })
  }

  /** The other side may open streams before its answer to our greeting has been read. Those wait for this. */
  async settledWith(peer: string): Promise<void> {
    await Promise.allSettled([...this.#underWay].flatMap(([to, greeting]) => (to.peer === peer ? greeting : [])))
  }

  /** Two dials may end in one connection, on which a stranger may greet only once. */
  greet(connection: Connection): Promise<Link> {
    return this.#underWay.get(connection) ?? this.#greetAnew(connection)
  }

  async answerHello(hello: Request<'hello'>, connection: Connection): Promise<Answer<'hello'>> {
    const { authority, noticeboard, links, presence, tasks, problems } = this.#needs
    const { peer } = connection
    if (links.size >= MAX_LINKS && !links.has(peer)) {
      throw new WeightSyncError('busy', `This member has its limit of ${MAX_LINKS} neighbours.`)
    }
    const card = await presence.card()
    // A peer that was allowed by id first comes with no card, to learn which mesh this is.
    if (hello.card) await admit(this.#needs, peer, hello, false)
    else if (!noticeboard.roleOf(peer)) throw strangerError(peer, authority.isRevoked(peer, null))
    if (hello.format !== RECORD_FORMAT) {
      if (this.#noteMismatch(peer, 'older', false))
        problems.report(new WeightSyncError('unsupported_version', upgradeAdvice(peer)), { peer })
      throw new WeightSyncError('future_format', upgradeAdvice(peer))
    }
    const answer = { card, roster: authority.roster, degree: links.size }
    tasks.signal.throwIfAborted()
    if (hello.card) links.add(connection, hello)
    return answer
  }

  #greetAnew(connection: Connection): Promise<Link> {
    const greeting: Promise<Link> = this.#greet(connection).finally(
      () => this.#underWay.get(connection) === greeting && this.#underWay.delete(connection),
    )
    this.#underWay.set(connection, greeting)
    return greeting
  }

  async #greet(connection: Connection): Promise<Link> {
    const { clock, tasks, authority, noticeboard, links, presence, contacts } = this.#needs
    const { peer } = connection
    const isKnown = noticeboard.members.has(peer) || contacts.some((address) => peerOfAddress(address) === peer)
    try {
      const card = await presence.card()
      const hello = { card, roster: provingRoster(card, authority.rosters), degree: links.size }
      const reply = await raceSignal(sayHello(clock, connection, links.meter(peer), hello), tasks.signal)
      await admit(this.#needs, peer, reply, isKnown)
      tasks.signal.throwIfAborted()
      return links.add(connection, reply)
    } catch (error) {
      if (hasCode(error, 'unsupported_version', 'future_format'))
        this.#noteMismatch(peer, error.code === 'future_format' ? 'newer' : 'older', true)
      if (!links.has(peer) && connection.isOutbound) connection.abort(error as Error)
      throw error
    }
  }

  #noteMismatch(...facts: Parameters<Noticeboard['noteMismatch']>): boolean {
    const isNews = this.#needs.noticeboard.noteMismatch(...facts)
    if (isNews) this.#needs.presence.changed()
    return isNews
  }

  #dropRevoked(): void {
    const { authority, noticeboard, links, transport } = this.#needs
    for (const connection of transport.connections()) {
      const { peer } = connection
      const wasMember = links.has(peer) || authority.isRevoked(peer, null)
      if (wasMember && !noticeboard.roleOf(peer))
        connection.abort(new WeightSyncError('revoked', `${peer} has been revoked.`))
    }
  }
}
