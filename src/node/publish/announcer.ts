import { isDeepStrictEqual } from 'node:util'
import type { Position } from '../../history/records/member-records.js'
import { beats, refOf, sizeOf } from '../../history/records/model-records.js'
import { isList } from '../../history/records/piece-list.js'
import type { Member } from '../members/member.js'
import type { Link } from '../mesh/link.js'
import type { Request } from '../mesh/messages.js'
import type { Holding } from '../replica/holding.js'
import type { BackgroundJob } from '../runtime/tasks.js'

/** A delta this small rides along with its announcement, which saves a round trip. */
const INLINE_BYTES = 16 * 1024
/** A version below this size is passed on by its followers sooner than they could fetch it from further away. */
const QUICK = { bytes: 256 * 1024, reportMs: 1000 }

interface AnnouncerNeeds extends Holding {
  position(): Position
}

/** Tells neighbours where this node stands with a model, as soon as that changes. It doubles as the ack. */
export class Announcer {
  readonly #needs: AnnouncerNeeds
  /** The links with an announcement in flight, and whether another must follow. */
  readonly #sending = new Map<Link, { again: boolean }>()
  readonly #told = new WeakMap<Link, Position>()
  readonly #reporting: BackgroundJob
  #looked: Position | undefined
  #scheduled = false

  constructor(needs: AnnouncerNeeds) {
    this.#needs = needs
    this.#reporting = needs.tasks.job(() => (this.#isUntold(needs.position()) ? needs.presence.report() : undefined))
    needs.replica.on('stored', ({ author }) => author === needs.peer && this.#tellAll())
  }

  /** Changes within one run of promises go out together, and in one write with the reply that led to them. */
  soon(): void {
    if (this.#scheduled) return
    this.#scheduled = true
    this.#needs.env.soon(() => {
      this.#scheduled = false
      this.#tellAll()
    })
  }

  /** For a neighbour that has just been greeted, and may have forgotten what it was told. */
  tellAgain(link: Link): void {
    this.#told.delete(link)
    this.#tell(link)
  }

  /** Call it at intervals. What was untold at the last call too, the author is not about to report. */
  reportIfUntold(): void {
    const earlier = this.#looked
    const position = this.#needs.position()
    this.#looked = this.#isUntold(position) ? position : undefined
    if (earlier && this.#looked && this.#isUntold(earlier)) this.#needs.presence.changed()
  }

  /** All members are to know of holds and faults, and of one member that has the best head and its snapshot. */
  #isUntold({ model, head, snapshot, held, problem }: Position): boolean {
    const { peer, noticeboard } = this.#needs
    const toldBy = (member?: Member): Position | undefined =>
      member?.report?.positions.find((each) => each.model === model)
    const own = toldBy(noticeboard.members.get(peer))
    if (!head && !problem) return own !== undefined
    if (held !== (own?.held ?? false) || problem?.code !== own?.problem?.code) return true
    if (own?.head && beats(own.head, head ?? undefined)) return true
    const told = [own, ...noticeboard.online().map(toldBy)]
    const isBest = head !== null && told.every((other) => beats(head, other?.head ?? undefined))
    return isBest || told.every((other) => snapshot > (other?.snapshot ?? 0))
  }

  #tellAll(): void {
    const { peer, tasks, links, noticeboard, rollCall, history } = this.#needs
    const { model, head } = history
    if (tasks.signal.aborted) return
    for (const link of links.all()) this.#tell(link)
    rollCall.moved(model)
    if (head?.author !== peer) return
    const isQuick =
      sizeOf(head.pieces) < QUICK.bytes && noticeboard.online().every(({ peer }) => noticeboard.follows(peer, model))
    this.#reporting.within(isQuick ? QUICK.reportMs : 5)
  }

  #tell(link: Link): void {
    const sending = this.#sending.get(link)
    if (sending) sending.again = true
    else this.#needs.tasks.spawn(this.#send(link))
  }

  async #send(link: Link): Promise<void> {
    const { links, requests, presence } = this.#needs
    const state = { again: true }
    this.#sending.set(link, state)
    try {
      while (state.again) {
        state.again = false
        const first = this.#needs.position()
        if (isDeepStrictEqual(this.#told.get(link), first) || (!first.head && !first.problem)) continue
        const { tail, ...attached } = await this.#attachments(link)
        // The author has usually applied the version by now, and saying so here saves a second announcement.
        const latest = this.#needs.position()
        const position = latest.head?.id === first.head?.id ? latest : first
        const request = { counter: presence.nextCounter(), position, isLeaf: links.size === 1, ...attached }
        await requests.ask(link.peer, 'head', request, tail)
        this.#told.set(link, position)
      }
    } catch {
      // The next report tells it the same.
    } finally {
      this.#sending.delete(link)
    }
  }

  /** Only the author sends more than was asked for, so that nothing arrives twice. */
  async #attachments(link: Link): Promise<Pick<Request<'head'>, 'version' | 'pieces'> & { tail?: Uint8Array[] }> {
    const {
      peer,
      pieces,
      noticeboard,
      replica: { model, history },
    } = this.#needs
    const version = history.head
    const theirs = noticeboard.positionOf(link.peer, model)?.head
    if (version?.author !== peer || !noticeboard.follows(link.peer, model) || !beats(refOf(version), theirs)) return {}
    if (this.#told.get(link)?.head?.id === refOf(version).id) return {}
    if (theirs?.id !== version.parent || sizeOf(version.pieces) > INLINE_BYTES || version.pieces.some(isList))
      return { version }
    const tail = await Promise.all(version.pieces.map(({ hash }) => pieces.get(hash)))
    return tail.every((bytes) => bytes !== undefined) ? { version, pieces: version.pieces, tail } : { version }
  }
}
