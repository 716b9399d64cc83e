import { toWeightSyncError, type WeightSyncError } from '../../errors.js'
import type { Problem } from '../api.js'
import { peerOfAddress } from '../members/addresses.js'
import { backOff } from '../runtime/back-off.js'
import { problemOf } from '../runtime/problems.js'
import type { BackgroundJob } from '../runtime/tasks.js'
import { briefly, onAbort } from '../runtime/waiting.js'
import type { Greeter } from './greeter.js'
import type { Link } from './link.js'
import type { MeshNeeds } from './mesh.js'
import type { Request } from './messages.js'
import type { NoticeSync } from './notice-sync.js'
import type { Requests } from './requests.js'
import { Search } from './search.js'

/** A node dials until it has `wanted` neighbours, and past `ample` parts from those that have `spare` others. */
const LINKS = { wanted: 6, ample: 12, spare: 5 }
const REDIAL_MS = { first: 250, most: 20_000, longAbsent: 300_000, afterParting: 60_000 }
/** A node that has neighbours tries an absent member again after a tenth of its absence, and only so many a second. */
const PROBES = { connected: 2, alone: 8, gapMs: 400, shareOfAbsence: 0.1 }
const TEND_EVERY_MS = 500
const GOODBYE = { ms: 1000, writers: 4, dialMs: 3000 }

interface NeighboursNeeds extends MeshNeeds {
  requests: Requests
  greeter: Greeter
  sync: NoticeSync
}

/** Keeps a bounded number of links, and for ever tries the members that seem to be away, in case the mesh has split. */
export class Neighbours {
  /** Whether this node has heard from a neighbour, or tried its first choices in vain. */
  settled = false
  /** Why a member has said that this node is none, until another link is made. */
  shutOut: Problem | null = null
  readonly search: Search
  readonly #needs: NeighboursNeeds
  readonly #contacts = new Map<string, string[]>()
  readonly #dialling = new Map<string, Promise<void>>()
  /** Those being dialled although they seem to be away. Dials to others must not crowd these out. */
  readonly #probing = new Set<string>()
  readonly #retries = new Map<string, { failures: number; after: number; refusal?: string; hasParted?: boolean }>()
  readonly #tending: BackgroundJob
  #probedAt = -Infinity
  #started = false

  constructor(needs: NeighboursNeeds) {
    this.#needs = needs
    const { tasks, changes, noticeboard, links, greeter, sync } = needs
    this.search = new Search({
      ...needs,
      meet: async (connection) => sync.compare(await greeter.greet(connection)),
      refused: (error, peer) => this.#noteRefusal(error, peer),
    })
    this.#tending = tasks.job(() => this.#tend())
    for (const address of needs.contacts) {
      const peer = peerOfAddress(address)
      if (peer !== '' && peer !== needs.peer) this.#contacts.set(peer, [...(this.#contacts.get(peer) ?? []), address])
    }
    noticeboard.on('notice', ({ type, author }) => type === 'card' && this.rediscovered(author))
    links.on('greeted', (link) => {
      this.#retries.delete(link.peer)
      this.shutOut = null
      void sync.compare(link).then(() => this.#settle())
      this.#tendSoon()
      changes.notify()
    })
    links.on('unlinked', (link) => {
      noticeboard.unlinked(link)
      this.#tendSoon()
      changes.notify()
    })
    onAbort(tasks.signal, () => {
      for (const link of links.all()) link.close(tasks.signal.reason)
    })
  }

  get isDialling(): boolean {
    return this.#dialling.size > 0
  }

  get contacts(): string[] {
    return [...this.#contacts.keys()]
  }

  start(): void {
    this.#started = true
    this.search.start()
    this.#tending.now()
  }

  /** The peer may be worth another try at once: it has a new card, or was seen on the local network. */
  rediscovered(peer: string): void {
    if (!this.#retries.get(peer)?.refusal) this.#retries.delete(peer)
    this.#tendSoon()
  }

  /** Resolves once the two have greeted each other, and this node has read the other's noticeboard. */
  connect(peer: string): Promise<void> {
    const ended = (): void => {
      this.#dialling.delete(peer)
      this.#probing.delete(peer)
    }
    const dialling = this.#dialling.get(peer) ?? this.#dial(peer).finally(ended)
    this.#dialling.set(peer, dialling)
    return dialling
  }

  /** Tells the neighbours, as far as they listen within a moment. They may all be leaving too, so it tells the writers. */
  async leave(): Promise<void> {
    this.#started = false
    this.search.end()
    const { env, peer: own, noticeboard, links, requests } = this.#needs
    const bye = { stopping: true, report: noticeboard.members.get(own)?.report }
    const tell = ({ peer }: { peer: string }): Promise<unknown> => requests.ask(peer, 'bye', bye)
    const writers = noticeboard.far().filter(({ peer }) => noticeboard.roleOf(peer) === 'writer')
    const calls = writers.slice(0, GOODBYE.writers).map((writer) => this.connect(writer.peer).then(() => tell(writer)))
    await Promise.all([
      briefly(env, GOODBYE.ms, Promise.allSettled(links.all().map(tell))),
      briefly(env, GOODBYE.dialMs, Promise.allSettled(calls)),
    ])
  }

  async answerBye({ stopping, report }: Request<'bye'>, from: string): Promise<void> {
    const { noticeboard, links, sync } = this.#needs
    const link = links.get(from)
    if (link && !stopping) link.parting = true
    this.#noteBye(from, stopping)
    // This is the last chance to take from its noticeboard what has not been fetched yet.
    if (link && stopping) await sync.compare(link)
    if (report) await noticeboard.post(report)
  }

  async #dial(peer: string): Promise<void> {
    const { tasks, noticeboard, transport, greeter, sync } = this.#needs
    const member = noticeboard.members.get(peer)
    const addresses = [...(this.#contacts.get(peer) ?? []), ...(noticeboard.cardOf(peer)?.addresses ?? [])]
    const connection = await transport.dial(peer, addresses, tasks.signal).catch((error: unknown) => {
      // It could be reached while it ran another release, so it has stopped.
      if (member?.mismatch?.wasDialled) member.mismatch = undefined
      throw error
    })
    await sync.compare(await greeter.greet(connection))
  }

  #settle(): void {
    if (this.settled) return
    this.settled = true
    this.#needs.changes.notify()
  }

  #tendSoon(): void {
    if (this.#started) this.#tending.within(10)
  }

  #tend(): void {
    if (!this.#started) return
    this.#tending.within(TEND_EVERY_MS)
    const { env, tasks, authority, noticeboard, links, transport, via } = this.#needs
    const now = env.now()
    // With fewer links than a parting leaves, those that it parted from may be the only members left.
    if (links.size < LINKS.spare - 1)
      for (const [peer, { hasParted }] of this.#retries) if (hasParted) this.#retries.delete(peer)
    const dueAt = (peer: string): number => this.#retries.get(peer)?.after ?? -Infinity
    const isFree = (peer: string): boolean => !links.has(peer) && !this.#dialling.has(peer) && now >= dueAt(peer)
    // With nowhere else to look, those that have vanished may be the only way back after a split.
    const reachable = (via.length > 0 ? noticeboard.others() : noticeboard.withVanished())
      .filter(({ peer, card }) => isFree(peer) && (card.addresses.length > 0 || this.#contacts.has(peer)))
      .filter(({ card, report }) => !(card.ephemeral && report?.next === 0))
    const online = reachable.filter((member) => noticeboard.isOnline(member))
    const wanted = Math.min(online.length, LINKS.wanted - links.size - (this.#dialling.size - this.#probing.size))
    for (let left = wanted; left > 0; left--)
      this.#try(online.splice(Math.floor(env.random() * online.length), 1)[0].peer, REDIAL_MS.most)

    const alone = links.size === 0
    const away = [
      ...reachable
        .filter((member) => !noticeboard.isOnline(member))
        .sort((a, b) => dueAt(a.peer) - dueAt(b.peer) || b.seenAt - a.seenAt),
      ...this.contacts
        // Others may have formed the mesh without the owner, who then knows of nobody to dial.
        .filter((peer) => alone || peer === authority.mesh)
        .filter((peer) => !noticeboard.members.has(peer) && !authority.isRevoked(peer, null) && isFree(peer))
        .map((peer) => ({ peer, seenAt: now })),
    ]
    const pace = alone ? Infinity : Math.floor((now - this.#probedAt) / PROBES.gapMs)
    const probes = Math.min(pace, (alone ? PROBES.alone : PROBES.connected) - this.#probing.size)
    for (const { peer, seenAt } of away.slice(0, Math.max(0, probes))) {
      const wait = alone ? 0 : Math.min(REDIAL_MS.longAbsent, PROBES.shareOfAbsence * (now - seenAt))
      this.#probing.add(peer)
      this.#probedAt = now
      this.#try(peer, Math.max(REDIAL_MS.most, wait))
    }
    const hasTried = this.search.hasLooked && [...this.#dialling.keys()].every((peer) => this.#retries.has(peer))
    if (alone && hasTried) this.#settle()

    for (const peer of this.#retries.keys()) {
      if (noticeboard.cardOf(peer) || this.#contacts.has(peer)) continue
      this.#retries.delete(peer)
      tasks.spawn(transport.forget(peer))
    }
    const staying = links.all().filter(({ parting }) => !parting)
    const spare = staying
      .filter(({ degree, since }) => degree >= LINKS.spare && now - since > 1000)
      .sort((a, b) => b.degree - a.degree)
    for (const link of spare.slice(0, Math.max(0, staying.length - LINKS.ample))) tasks.spawn(this.#part(link))
  }

  #try(peer: string, most: number): void {
    const { env, tasks, problems } = this.#needs
    const failed = (cause: unknown): void => {
      const error = toWeightSyncError(cause, 'unreachable')
      const { failures = 0, refusal } = this.#retries.get(peer) ?? {}
      const wait = backOff(failures, { first: REDIAL_MS.first, most }) * (0.75 + env.random() / 2)
      this.#retries.set(peer, {
        failures: failures + 1,
        after: env.now() + wait,
        refusal: error.retryable ? undefined : error.code,
      })
      if (!error.retryable && error.code !== refusal) problems.report(error, { peer })
      this.#noteRefusal(error, peer)
    }
    tasks.spawn(
      this.connect(peer)
        .catch(failed)
        .then(() => this.#tendSoon()),
    )
  }

  /** One member that has yet to hear of this node's admission does not shut it out. */
  #noteRefusal({ code, message }: WeightSyncError, peer: string): void {
    const { env, links, peer: own } = this.#needs
    // The same codes are this node's own, when it is the other that is no member.
    if (!['revoked', 'not_a_member', 'ticket_expired'].includes(code) || !message.includes(own)) return
    if ((code === 'revoked' || links.size === 0) && this.shutOut?.code !== code)
      this.shutOut = problemOf(code, message, env.date(), { peer })
  }

  /** One that stops may be back at once. Two that have parted stay apart for a while. */
  #noteBye(peer: string, isStopping: boolean): void {
    const after = this.#needs.env.now() + (isStopping ? REDIAL_MS.first : REDIAL_MS.afterParting)
    this.#retries.set(peer, { failures: 1, after, hasParted: !isStopping })
  }

  async #part(link: Link): Promise<void> {
    link.parting = true
    this.#noteBye(link.peer, false)
    await this.#needs.requests.ask(link.peer, 'bye', { stopping: false }).catch(() => {})
    for (let open = link.connection; open; open = link.connection)
      open.abort(new Error('This node has enough neighbours.'))
  }
}
