import { EventEmitter } from 'node:events'
import { type CardRecord, MAX_ADDRESSES, type ReportRecord } from '../../history/records/member-records.js'
import { isDoubted } from '../members/member.js'
import type { Notice } from '../members/notices.js'
import type { BackgroundJob } from '../runtime/tasks.js'
import type { MeshNeeds } from './mesh.js'
import { TwinWatch, twinError } from './twin-watch.js'

/** Reports slow down as the mesh grows, since each one reaches every member. */
const HEARTBEAT_MS = { least: 5000, perMember: 1000 }
const REPORT_GAP_MS = { least: 50, perMember: 30 }
/** More than a counter can rise between two reports: the announcements after the last one used counters too. */
const LEAP = 3_600_000

interface PresenceEvents {
  /** The mesh knew of higher counters under this key, so it may have ignored all that this run has said. */
  overtaken: []
}

/** Tells the mesh about this node, in its card and its reports. */
export class Presence extends EventEmitter<PresenceEvents> {
  readonly #needs: MeshNeeds
  readonly #twins: TwinWatch
  readonly #reporting: BackgroundJob
  #card: CardRecord | undefined
  #counter: number
  #countedAt: number
  #reportedAt = -Infinity
  #stopping = false

  constructor(needs: MeshNeeds) {
    super()
    const { env, tasks, noticeboard, links } = needs
    this.#needs = needs
    this.#twins = new TwinWatch(env)
    this.#reporting = tasks.job(() => this.report())
    // The date is only a first guess at a counter above those of earlier runs. The mesh corrects it.
    this.#counter = Math.max(0, env.date())
    this.#countedAt = env.now()
    noticeboard.on('notice', (notice) => this.#heard(notice))
    // A report costs every member something, and one more link changes nothing that they rely on.
    links.on('greeted', (_, isNew) => (!isNew || links.size === 1) && this.changed())
    links.on('unlinked', () => this.changed())
  }

  /** It rises by one at each use, and by one each millisecond. */
  nextCounter(): number {
    const elapsed = Math.floor(this.#needs.env.now() - this.#countedAt)
    this.#countedAt += elapsed
    this.#counter += Math.max(1, elapsed)
    return this.#counter
  }

  addresses(): string[] {
    return this.#needs.transport.addresses().slice(0, MAX_ADDRESSES)
  }

  /** This node's card, made again if its addresses have changed, or it has been dismissed. */
  async card(): Promise<CardRecord> {
    const { signer, identity, noticeboard, stay } = this.#needs
    const [addresses, dismissed] = [this.addresses(), noticeboard.dismissedAt(identity.peer)]
    if (this.#card && this.#card.counter > dismissed && String(this.#card.addresses) === String(addresses))
      return this.#card
    this.#counter = Math.max(this.#counter, dismissed)
    const { credential, models, name = null, channel = null } = identity
    const body = { counter: this.nextCounter(), credential, addresses, ...stay, models, name, channel }
    const card = await signer.sign<CardRecord>({ type: 'card', ...body, ...this.#twins.fields })
    this.#card = card
    await noticeboard.post(card)
    return card
  }

  /** Asks for a report soon. */
  changed(): void {
    const { env, noticeboard } = this.#needs
    const gap = REPORT_GAP_MS.least + REPORT_GAP_MS.perMember * noticeboard.online().length
    this.#reporting.within(Math.max(5, this.#reportedAt + gap - env.now()))
  }

  /** Once one report has said that the node stops, so does any that was due just then. */
  async report(stopping = false): Promise<void> {
    const { env, signer, noticeboard, positions } = this.#needs
    this.#stopping ||= stopping
    const heartbeat = Math.max(HEARTBEAT_MS.least, HEARTBEAT_MS.perMember * noticeboard.online().length)
    if (!this.#stopping) this.#reporting.within(heartbeat)
    await this.card()
    this.#reportedAt = env.now()
    const next = this.#stopping ? 0 : heartbeat
    const body = {
      counter: this.nextCounter(),
      next,
      positions: positions(null),
      lost: noticeboard.lost(),
      outdated: noticeboard.outdated(),
      ...this.#twins.fields,
    }
    await noticeboard.post(await signer.sign<ReportRecord>({ type: 'report', ...body }))
  }

  #heard(notice: Notice): void {
    const { identity, noticeboard, problems } = this.#needs
    if (notice.type === 'dismissal' && this.#card && noticeboard.isPutOut(this.#card)) this.#reporting.now()
    if (notice.type !== 'card' && notice.type !== 'report') return
    const author = noticeboard.members.get(notice.author)
    if (notice.author === identity.peer) {
      if (!this.#twins.isOurs(notice)) this.#overtake(notice)
      return
    }
    if (author && notice.twin && author.blame?.code !== 'key_in_use')
      author.blame = problems.report(twinError(author.peer), { peer: author.peer })
    // A report is how a member shows that it is still there, when another says that it has lost it.
    const own = noticeboard.members.get(identity.peer)
    if (own && isDoubted(own)) this.changed()
  }

  /** Another run of this key, past or present, has signed a higher counter. */
  #overtake(notice: CardRecord | ReportRecord): void {
    const { identity, problems } = this.#needs
    const hadTwin = this.#twins.hasTwin
    const isNewRun = this.#twins.note(notice)
    const hasTwin = this.#twins.hasTwin
    if (hasTwin && !hadTwin) problems.report(twinError(identity.peer), { peer: identity.peer })
    this.#counter = Math.max(this.#counter, notice.counter + (hadTwin ? 1 : LEAP))
    this.#card = undefined
    // Twins would else overtake each other as fast as they could.
    if (hadTwin && !isNewRun) return
    this.#reporting.now()
    this.emit('overtaken')
  }
}
