import { EventEmitter } from 'node:events'
import { hasCode, quote, WeightSyncError } from '../../errors.js'
import { refOf, type VersionRecord } from '../../history/records/model-records.js'
import { idOf } from '../../history/records/record.js'
import type { Pacing } from '../../weights/pacing.js'
import type { Problem } from '../api.js'
import type { Problems } from '../runtime/problems.js'
import type { Holder, Loaded, Opened, RebuildOptions } from './holder.js'
import { alteredIn, findAltered } from './loading.js'
import type { Mover } from './mover.js'
import type { Readers } from './readers.js'
import type { Applied, Replica, Turn } from './replica.js'

interface ServingEvents {
  /** Another version is served, and the lock has been released. */
  applied: [Applied]
  /** Anything that other members are told of. */
  changed: []
  /** Its weights may have been damaged. */
  suspect: []
}

interface ServingNeeds {
  pacing: Pacing & { signal: AbortSignal }
  problems: Problems
  channel: string | undefined
  replica: Replica
  headHolder: Holder
  holder: Holder
  mover: Mover
  readers: Readers
}

/**
 * The version that readers and clients get. As a rule that is the replica's. On a channel or under a hold it is
 * *apart*: it has a holder of its own, and the replica goes on following the head out of their sight.
 */
export class Serving extends EventEmitter<ServingEvents> {
  isApart: boolean
  /** Why it is not at its target, while it is apart. */
  problem: Problem | null = null
  readonly #needs: ServingNeeds
  #isSuspect = false
  #isAltered = false
  #failures = 0

  constructor(needs: ServingNeeds) {
    super()
    this.#needs = needs
    this.isApart = needs.channel !== undefined || this.isHeld
    needs.replica.on('applied', (applied) => this.isApart || this.emit('applied', applied))
    needs.replica.on('changed', () => this.emit('changed'))
  }

  get live(): Loaded | undefined {
    return this.isApart ? this.#needs.holder.live : this.#needs.replica.live
  }

  get isHeld(): boolean {
    return this.#needs.replica.history.served?.isHeld ?? false
  }

  /** For the audit. */
  get current(): Loaded | undefined {
    return this.#needs.holder.live
  }

  mendSoon(): void {
    this.#isSuspect = true
    this.emit('suspect')
  }

  isAt({ id }: { id: string }): boolean {
    return this.live !== undefined && idOf(this.live.version) === id && !this.#isSuspect && !this.#isAltered
  }

  requireLive(): Loaded {
    const { pacing, channel, replica } = this.#needs
    if (!this.isApart || (!replica.history.head && !this.live)) return replica.requireLive()
    pacing.signal.throwIfAborted()
    if (this.live) return this.live
    const why = this.problem?.message ?? `Promote one to the channel ${quote(channel ?? '')}, or wait for it to load.`
    throw new WeightSyncError('not_found', `This node serves no version of ${quote(replica.model)} yet. ${why}`)
  }

  /** A retained version, by default the one that is served. It is not reclaimed until it is released. */
  async open(wanted: VersionRecord | undefined, options: RebuildOptions): Promise<Opened> {
    const { replica, holder, readers } = this.#needs
    while (!holder.isWhole) (await readers.enter(options.signal))()
    if (!this.isApart) return replica.open(wanted, options)
    const version = wanted ?? this.requireLive().version
    if (!this.isAt(refOf(version))) return replica.open(version, options)
    const [opened, unprotect] = [holder.open(), replica.history.protect(idOf(version))]
    const release = (): void => {
      opened.release()
      unprotect()
    }
    return { ...opened, release }
  }

  setProblem(error: unknown): void {
    const { problems, replica } = this.#needs
    if ((error instanceof Error ? error.message : undefined) === this.problem?.message) return
    this.problem = error === undefined ? null : problems.report(error, { model: replica.model })
    this.emit('changed')
  }

  /** Call it in a turn. It keeps the weights that are live, which are copied only when the head next changes them. */
  setApart(): void {
    const { replica, holder } = this.#needs
    if (!this.isApart) holder.adopt(replica.requireLive())
    this.isApart = true
  }

  /** Call it in a turn, while it is apart. */
  async moveTo(version: VersionRecord): Promise<void> {
    const { replica, mover, readers } = this.#needs
    const { branch } = replica.history
    await this.#check()
    if (this.isAt(refOf(version))) return
    const from = this.live && refOf(this.live.version)
    const isOnward =
      !from || (from.seq <= version.seq && (await branch.includes(from)) && (await branch.includes(refOf(version))))
    const lock = (): Promise<() => void> => readers.exclude(version, (error) => this.setProblem(error))
    const done = await mover.move(version, lock, this.#isAltered || this.#failures >= 2).catch((error: unknown) => {
      this.#failures++
      this.#isSuspect ||= hasCode(error, 'checksum_mismatch')
      throw error
    })
    this.#failures = 0
    this.#isAltered = false
    this.problem = null
    const live = this.live as Loaded
    if (from?.id !== idOf(version))
      this.emit('applied', { ...done, live, left: [], forked: !isOnward, fetchedBytes: 0 })
    this.emit('changed')
  }

  /** Goes to the head, and from then on serves whatever the replica has. */
  async rejoin(turn: Turn): Promise<void> {
    const { replica, headHolder, holder, readers } = this.#needs
    await turn.load()
    const head = replica.current
    if (head) await this.moveTo(head.version)
    const unlock = head ? await readers.exclude(head.version, (error) => this.setProblem(error)) : undefined
    if (head && holder.live?.place === 'memory') headHolder.adopt(holder.live)
    holder.vacate()
    this.isApart = false
    unlock?.()
    this.emit('changed')
  }

  /** Call it in a turn. */
  async vacate(): Promise<void> {
    const { holder, readers } = this.#needs
    if (!holder.live) return
    const unlock = await readers.exclude(holder.live.version, () => {})
    holder.vacate()
    unlock()
    this.emit('changed')
  }

  async #check(): Promise<void> {
    const { pacing, problems, replica } = this.#needs
    const { live } = this
    const tensor = live && this.#isSuspect ? await findAltered(live, pacing) : undefined
    this.#isSuspect = false
    if (!live || tensor === undefined || this.#isAltered) return
    this.#isAltered = true
    problems.report(alteredIn(live, tensor), { model: replica.model })
  }
}
