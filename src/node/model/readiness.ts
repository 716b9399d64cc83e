import { refOf } from '../../history/records/model-records.js'
import type { ModelStatus, VersionRef } from '../api.js'
import type { Target } from '../channels/target.js'
import { bestFirst } from '../follow/choose-head.js'
import type { Following } from '../follow/following.js'
import { dateOf } from '../members/absence.js'
import { problemIn } from '../replica/position.js'

/** A node that has caught up once stays ready through a lag this short, or readiness would flap at every version. */
const TOLERATED_LAG_MS = 30_000
const REMEMBERED_HEADS = 128

interface ReadinessNeeds extends Following {
  target: Target
  /** Whether the node serves other models already. */
  isInService(): boolean
}

/** How far a model is behind, and whether it should be served from. */
export class Readiness {
  readonly #needs: ReadinessNeeds
  #isLate: boolean
  #hasCaughtUp = false
  #behindSince: number | undefined
  /** When the mesh's head was first known to have each `seq`, rising. */
  readonly #heads: { seq: number; at: number }[] = []
  #forgottenSeq = 0
  /** When each channel was first known to name its version. */
  readonly #promotions = new Map<string, { id: string | undefined; at: number }>()

  constructor(needs: ReadinessNeeds) {
    this.#needs = needs
    this.#isLate = needs.isInService() && !needs.replica.history.head
    const noteServed = (): void => {
      this.#isLate &&= needs.clients.slowest === null
    }
    needs.clients.on('changed', noteServed)
    needs.serving.on('changed', noteServed)
    needs.serving.on('applied', () => {
      this.#behindSince = undefined
      this.measureLag()
    })
  }

  /**
   * Whether the node's own readiness rests on this model, though it does not follow it by name. One that came while the
   * node was serving others counts only once it has been served, since until then nobody relies on it.
   */
  get isOwed(): boolean {
    return !this.#isLate && (this.#needs.serving.live !== undefined || this.measureLag() > 0)
  }

  /** Call it when members' heads may have changed, so that it knows since when it is behind. */
  measureLag(): number {
    const { clock, links, archive, replica, serving, follower } = this.#needs
    this.#noteTargets(Math.max(follower.best?.seq ?? 0, replica.headRef?.seq ?? 0))
    const live = serving.live && refOf(serving.live.version)
    const lag = this.lagOf(live)
    this.#behindSince = lag === 0 ? undefined : (this.#behindSince ?? clock.now())
    this.#hasCaughtUp ||= lag === 0 && live !== undefined && (links.size > 0 || !!archive?.isInReach)
    return lag
  }

  /** How far a version is from the best head that is known, or from that of the channel or hold. Any other is 1 or more. */
  lagOf(held: VersionRef | undefined): number {
    const { channel, replica, serving, target, follower } = this.#needs
    const live = serving.live && refOf(serving.live.version)
    const due =
      channel === undefined && !serving.isHeld
        ? bestFirst([follower.best ?? [], replica.headRef ?? [], live ?? []].flat()).at(0)
        : target.version
    return !due || due.id === held?.id ? 0 : Math.max(1, Math.abs(due.seq - (held?.seq ?? 0)))
  }

  /** Since when a member that serves this `seq`, or this channel, has had another target. Nothing, if that is too long ago. */
  dueSince(seq: number, channel: string | undefined): number | undefined {
    if (channel !== undefined) return this.#promotions.get(channel)?.at
    return seq < this.#forgottenSeq ? undefined : this.#heads.find((head) => head.seq > seq)?.at
  }

  status(): Omit<ModelStatus, 'required'> {
    const { clock, neighbours, archive, replica, serving, follower, clients, leases } = this.#needs
    const [{ live }, { history }, problem] = [serving, replica, problemIn(this.#needs)]
    const channels = this.#needs.channels
      .of(replica.model)
      .flatMap(({ channel, promotions: [{ version }] }) => (version ? [[channel, { ...version }]] : []))
    const id = live ? refOf(live.version).id : null
    const lag = this.measureLag()
    const isTolerated = this.#hasCaughtUp && !problem && clock.now() - (this.#behindSince ?? 0) < TOLERATED_LAG_MS
    return {
      seq: live?.version.seq ?? 0,
      id,
      checksum: live?.version.checksum ?? null,
      modelBytes: live?.version.modelBytes ?? 0,
      held: live?.place ?? null,
      head: replica.headRef ?? null,
      superseded: structuredClone(replica.lost),
      onHold: serving.isHeld,
      channels: Object.fromEntries(channels),
      lag,
      behindSince: this.#behindSince === undefined ? null : new Date(dateOf(clock, this.#behindSince)).toISOString(),
      ready:
        clients.slowest?.id === id &&
        neighbours.settled &&
        !archive?.isStarting &&
        !replica.isHalted &&
        (lag === 0 || isTolerated),
      clients: {
        lacking: clients.lacking,
        serving: clients.slowest,
        behind: id !== null && clients.lacking === 0 && clients.slowest?.id !== id,
        failure: clients.failure,
      },
      problem,
      transfer: follower.transfer,
      pins: Object.fromEntries([...history.pins].map(([name, version]) => [name, { ...version }])),
      leases: leases.count,
    }
  }

  #noteTargets(seq: number): void {
    const { clock, channels, replica } = this.#needs
    const [heads, at] = [this.#heads, clock.now()]
    // A deletion or a revocation takes the head back.
    while ((heads.at(-1)?.seq ?? 0) > seq) heads.pop()
    if (seq < this.#forgottenSeq) this.#forgottenSeq = 0
    if (seq > (heads.at(-1)?.seq ?? 0)) heads.push({ seq, at })
    if (heads.length > REMEMBERED_HEADS) this.#forgottenSeq = heads.shift()?.seq ?? 0
    for (const { channel, promotions } of channels.of(replica.model)) {
      const id = promotions[0].version?.id
      if (this.#promotions.get(channel)?.id !== id) this.#promotions.set(channel, { id, at })
    }
  }
}
