import { LRUCache } from 'lru-cache'
import { raceSignal } from 'race-signal'
import { type ErrorCode, printable, toWeightSyncError, WeightSyncError } from '../../errors.js'
import type { Problem } from '../api.js'
import { parseVia, tcpAddress } from '../members/addresses.js'
import { backOff } from '../runtime/back-off.js'
import { problemOf } from '../runtime/problems.js'
import type { BackgroundJob } from '../runtime/tasks.js'
import { briefly } from '../runtime/waiting.js'
import type { MeshNeeds } from './mesh.js'
import type { Connection } from './transport.js'

/** A node that has neighbours goes on looking, since others may have formed a part of the mesh apart from it. */
const AGAIN_MS = { first: 250, most: 5000, linked: 10_000, perMember: 200 }
/** An address that does not answer keeps the next one waiting for no longer than `turnMs`. */
const DIALS = { atOnce: 8, turnMs: 1000 }

type Failure = WeightSyncError | undefined

interface SearchNeeds extends MeshNeeds {
  meet(connection: Connection): Promise<void>
  /** Is told of each greeting that fails. */
  refused(error: WeightSyncError, peer: string): void
}

/** Looks for members at the places that `via` names. Whoever answers there must prove that it is one. */
export class Search {
  /** Whether each place has been tried once. */
  hasLooked: boolean
  /** Why no member has been found, until one is. */
  alone: Problem | null = null
  readonly #needs: SearchNeeds
  readonly #looking: BackgroundJob
  /** By name or address. */
  readonly #underWay = new Map<string, Promise<unknown>>()
  readonly #outcomes = new LRUCache<string, { peer?: string; code?: ErrorCode }>({ max: 4096 })
  #failures = 0

  constructor(needs: SearchNeeds) {
    const { env, tasks, links, noticeboard, via } = needs
    this.#needs = needs
    this.hasLooked = via.length === 0
    this.#looking = tasks.job(() => {
      const linkedMs = AGAIN_MS.linked + AGAIN_MS.perMember * noticeboard.online().length
      this.#looking.within(
        (links.size > 0 ? linkedMs : backOff(this.#failures++, AGAIN_MS)) * (0.75 + env.random() / 2),
      )
      tasks.spawn(this.look(DIALS.atOnce))
    })
    links.on('greeted', () => {
      this.alone = null
      this.#failures = 0
    })
    const lost = (): void => {
      if (links.size > 0) return
      if (via.length > 0) this.#looking.within(AGAIN_MS.first)
      else if (needs.peer !== needs.authority.mesh) this.#checkForAddresses()
    }
    links.on('unlinked', lost)
    noticeboard.on('forgot', () => via.length === 0 && lost())
  }

  start(): void {
    const { via, rules } = this.#needs
    if (via.length > 0) this.#looking.now()
    else if (!rules.beganAlone) this.#checkForAddresses()
  }

  end(): void {
    this.#looking.end()
  }

  /** Tries each address at which no member is known to be; or once this node has a neighbour, `most` of them. */
  async look(most = Infinity): Promise<void> {
    const { env, tasks, links, changes, via } = this.#needs
    if (via.length === 0) return
    const found = (await Promise.all(via.map((name) => this.#once(name, () => this.#resolve(name))))).flat()
    const addresses = [...new Set(found.filter((each) => typeof each === 'string'))]
    const tries: Promise<Failure>[] = []
    const tryInTurn = async (): Promise<void> => {
      let isKnown = this.#known()
      while (addresses.length > 0 && !tasks.signal.aborted && (links.size === 0 || tries.length < most)) {
        const [address] = addresses.splice(Math.floor(env.random() * addresses.length), 1)
        if (isKnown(address)) continue
        tries.push(this.#once(address, () => this.#dial(address)))
        await briefly(env, DIALS.turnMs, tries[tries.length - 1])
        isKnown = this.#known()
      }
    }
    await Promise.all(Array.from({ length: DIALS.atOnce }, tryInTurn))
    const failures = [...found, ...(await Promise.all(tries))].filter((each) => each instanceof WeightSyncError)
    const { code = 'unreachable', message = '' } = failures.find(({ retryable }) => !retryable) ?? failures[0] ?? {}
    const goesOn = code === 'unreachable' ? ', and keeps trying' : ''
    if (links.size === 0) this.#sayAlone(code, `it has found no member at ${via.join(', ')}${goesOn}. ${message}`)
    this.hasLooked = true
    changes.notify()
  }

  #checkForAddresses(): void {
    const { contacts, noticeboard } = this.#needs
    if (contacts.length + noticeboard.others().length > 0) return
    this.#sayAlone('unreachable', 'it knows no address of a member, and waits to be dialled. Give it one with --via.')
  }

  #sayAlone(code: ErrorCode, why: string): void {
    const { env, problems } = this.#needs
    const [before, message] = [this.alone, `This node is alone: ${why.trim()}`]
    if (before?.code !== code) problems.report(new WeightSyncError(code, message))
    this.alone = { ...problemOf(code, message, env.date(), {}), ...(before && { time: before.time }) }
  }

  #once<T>(place: string, work: () => Promise<T>): Promise<T> {
    const result = this.#underWay.get(place) ?? work().finally(() => this.#underWay.delete(place))
    this.#underWay.set(place, result)
    return result as Promise<T>
  }

  /** Tells whether this node itself is at an address, or a member that it is in touch with now. */
  #known(): (address: string) => boolean {
    const { peer: own, noticeboard, links } = this.#needs
    const members = [noticeboard.members.get(own) ?? [], links.size > 0 ? noticeboard.online() : []].flat()
    const known = new Set(
      members.flatMap(({ peer, card }) => [peer, ...card.addresses.map((at) => at.split('/p2p/')[0])]),
    )
    return (address) => known.has(address) || known.has(this.#outcomes.get(address)?.peer ?? '')
  }

  async #resolve(name: string): Promise<string[] | WeightSyncError> {
    const { tasks, transport } = this.#needs
    const place = parseVia(name)
    if ('address' in place) return [place.address]
    try {
      const ips = await raceSignal(transport.resolve(place.host), tasks.signal)
      this.#outcomes.delete(name)
      return ips.map((ip) => tcpAddress(ip, place.port))
    } catch (cause) {
      const reason = printable(String((cause as NodeJS.ErrnoException).code))
      const message = `The name in --via ${name} does not resolve (${reason}). Check its spelling, or wait until it has an address.`
      return this.#tell(name, new WeightSyncError('unreachable', message))
    }
  }

  async #dial(address: string): Promise<Failure> {
    const { tasks, transport, authority, meet, refused } = this.#needs
    let peer = ''
    try {
      const connection = await transport.dial('', [address], tasks.signal)
      peer = connection.peer
      await meet(connection)
      this.#outcomes.set(address, { peer })
      return undefined
    } catch (cause) {
      const error = toWeightSyncError(cause, 'unreachable')
      const { code, message, retryable } = error
      if (retryable) return error
      refused(error, peer)
      const why =
        code === 'wrong_mesh'
          ? `which is of another mesh than this node's, ${authority.mesh}. Check --via, and the ticket or --dir.`
          : code === 'ticket_expired' && message.includes(peer)
            ? `whose ticket has expired, and which this node has not met. If it joined in time, trust it with --join ${address}/p2p/${peer}.`
            : `but the greeting failed. ${message}`
      return this.#tell(address, new WeightSyncError(code, `--via leads to a node at ${address}, ${why}`))
    }
  }

  /** Once, and not at each try. */
  #tell(place: string, error: WeightSyncError): WeightSyncError {
    if (this.#outcomes.get(place)?.code !== error.code) this.#needs.problems.report(error)
    this.#outcomes.set(place, { code: error.code })
    return error
  }
}
