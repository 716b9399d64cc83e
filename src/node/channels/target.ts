import { hasCode, quote, WeightSyncError } from '../../errors.js'
import { refOf, type VersionRecord, type VersionRef } from '../../history/records/model-records.js'
import type { Following } from '../follow/following.js'
import type { Turn } from '../replica/replica.js'
import { backOff } from '../runtime/back-off.js'
import type { BackgroundJob } from '../runtime/tasks.js'

const RETRY_MS = { first: 200, most: 10_000 }

/** What a node should serve of a model: where it is held, where its channel points, or the head. It brings it there. */
export class Target {
  /**
   * The counter of the last promotion that it has carried out. Being at the version is not enough for an ack, since the
   * node may be on its way to one that was promoted in between.
   */
  reached: number | undefined
  readonly #needs: Following
  readonly #moving: BackgroundJob
  #unprotect: (() => void)[] = []
  #failures = 0

  constructor(needs: Following) {
    this.#needs = needs
    this.#moving = needs.tasks.job(() => this.#reach({ mayFetch: true }))
    this.#protect()
    needs.replica.on('stored', () => needs.serving.isApart && this.#moving.now())
  }

  /** Nothing for a node that serves the head, or whose channel has no version. */
  get version(): VersionRef | undefined {
    const { channel, channels, replica } = this.#needs
    const { served } = replica.history
    if (served?.isHeld) return served.version
    if (channel === undefined) return undefined
    // If its channel has been cleared, the node stays where it was.
    return channels.versionOn(replica.model, channel) ?? (served?.channel === channel ? served.version : undefined)
  }

  /** At the node's start, from what it has stored. */
  async load(): Promise<void> {
    const { channel, problems, history } = this.#needs
    if (history.served && !history.served.isHeld && history.served.channel !== channel) {
      // It has left that channel, and must not go back to this version if it returns. Any later write stores that too.
      history.served = undefined
      await history.setServed(undefined).catch((error: unknown) => problems.report(error, { model: history.model }))
    }
    await this.#reach({ mayFetch: false })
    if (this.#needs.serving.isApart) this.#moving.now()
  }

  /** Call it when the model's channels have changed, or a member that may have their versions has come. */
  soon(): void {
    this.#protect()
    this.#failures = 0
    if (this.#needs.serving.isApart) this.#moving.now()
  }

  hold(signal: AbortSignal): Promise<VersionRecord> {
    const { channel = null, replica, serving } = this.#needs
    const work = async (): Promise<VersionRecord> => {
      const { version } = replica.requireLive()
      await replica.history.setServed({ version: refOf(version), channel, isHeld: true })
      serving.isApart = true
      this.#changed()
      return version
    }
    return replica.inTurn(work, signal)
  }

  /** Says whether it was held. The node then moves on in the background. */
  resume(signal: AbortSignal): Promise<boolean> {
    const { channel, replica } = this.#needs
    const work = async (): Promise<boolean> => {
      const { served } = replica.history
      if (!served?.isHeld) return false
      await replica.history.setServed(served.channel === channel ? { ...served, isHeld: false } : undefined)
      this.#changed()
      return true
    }
    return replica.inTurn(work, signal)
  }

  #changed(): void {
    this.soon()
    this.#needs.serving.emit('changed')
  }

  /** What any channel names is kept, so that every node can supply it, and so is what this node serves. */
  #protect(): void {
    const { channels, replica, serving } = this.#needs
    const named = channels.of(replica.model).map(({ promotions: [{ version }] }) => version)
    const live = serving.isApart && serving.live ? refOf(serving.live.version) : undefined
    const before = this.#unprotect
    this.#unprotect = [...named, this.version, live].flatMap((ref) => (ref ? replica.history.protect(ref.id) : []))
    for (const letGo of before) letGo()
  }

  async #reach({ mayFetch }: { mayFetch: boolean }): Promise<void> {
    const { tasks, channel, channels, replica, serving, follower, past } = this.#needs
    const { model, history } = replica
    const { version: target } = this
    const promotion = channel === undefined ? undefined : channels.get(model, channel)
    if (!serving.isApart || replica.isHalted) return
    try {
      if (target && !serving.isAt(target) && !history.baseOf(target.id)) {
        // A promotion may come just ahead of its version.
        if (!mayFetch || (follower.isMovingOn && target.seq > (history.head?.seq ?? 0))) return this.#later()
        await past.fetch(target, channel && channels.get(model, channel)?.promotions[0].by)
      }
      if (target ? !serving.isAt(target) : channel === undefined) await replica.inTurn((turn) => this.#move(turn))
      serving.setProblem(this.#lack())
      this.#failures = 0
      const promoted = promotion?.promotions[0].version
      if (!promoted || !serving.isAt(promoted) || this.reached === promotion.counter) return
      this.reached = promotion.counter
      serving.emit('changed')
    } catch (error) {
      if (tasks.signal.aborted) return
      // The members' heads may not be known yet.
      if (this.#failures > 1 || !hasCode(error, 'unavailable', 'unreachable')) serving.setProblem(error)
      if (hasCode(error, 'broken_invariant')) replica.setProblem(error)
      this.#later()
    } finally {
      this.#protect()
    }
  }

  #later(): void {
    this.#moving.within(backOff(this.#failures++, RETRY_MS))
  }

  async #move(turn: Turn): Promise<void> {
    const { channel, deletions, rules, replica, serving } = this.#needs
    const { history } = replica
    const { version: target } = this
    if (!serving.isApart) return
    if (!target) {
      serving.isApart = channel !== undefined
      // The replica tries again by itself, and says why it has to.
      return serving.isApart ? undefined : turn.load().catch(() => {})
    }
    const version = history.retained.get(target.id)?.version
    if (!version || deletions.covers(version)) return
    if (channel !== undefined && !serving.isHeld && history.served?.version.id !== target.id) {
      // What goes live must be the target after a crash too.
      await rules.flush()
      await history.setServed({ version: target, channel, isHeld: false })
    }
    await serving.moveTo(version, { onPending: (error) => serving.setProblem(error) })
  }

  #lack(): WeightSyncError | undefined {
    const { channel, channels, replica, serving } = this.#needs
    if (channel === undefined || serving.isHeld || !replica.history.head) return undefined
    if (channels.versionOn(replica.model, channel)) return undefined
    const message = `The channel ${quote(channel)} of ${quote(replica.model)} names no version.`
    return new WeightSyncError('not_found', `${message} A writer gives it one with \`weightsync promote\`.`)
  }
}
