import type { Clock } from '../../clock.js'
import { beats, refOf } from '../../history/records/model-records.js'
import type { ModelStatus } from '../api.js'
import type { Follower } from '../follow/follower.js'
import type { Links } from '../mesh/links.js'
import type { Neighbours } from '../mesh/neighbours.js'
import type { AttachedClients } from '../replica/attached-clients.js'
import type { Leases } from '../replica/leases.js'
import type { Replica } from '../replica/replica.js'

/** A node that has caught up once stays ready through a lag this short, or readiness would flap at every version. */
const TOLERATED_LAG_MS = 30_000

interface ReadinessNeeds {
  clock: Clock
  links: Pick<Links, 'size'>
  neighbours: Pick<Neighbours, 'settled'>
  replica: Replica
  follower: Pick<Follower, 'best' | 'transfer'>
  clients: AttachedClients
  leases: Leases
}

/** How far a model is behind, and whether it should be served from. */
export class Readiness {
  readonly #needs: ReadinessNeeds
  #hasCaughtUp = false
  #behindSince: number | undefined

  constructor(needs: ReadinessNeeds) {
    this.#needs = needs
    needs.replica.on('applied', () => {
      this.#behindSince = undefined
      this.measureLag()
    })
  }

  /** Call it when members' heads may have changed, so that it knows since when it is behind. */
  measureLag(): number {
    const { clock, links, replica, follower } = this.#needs
    const live = replica.live && refOf(replica.live.version)
    const ahead = [follower.best, replica.headRef].flatMap((head) => (head && beats(head, live) ? head : []))
    const lag = Math.max(0, ...ahead.map(({ seq }) => Math.max(1, seq - (live?.seq ?? 0))))
    this.#behindSince = lag === 0 ? undefined : (this.#behindSince ?? clock.now())
    this.#hasCaughtUp ||= lag === 0 && live !== undefined && links.size > 0
    return lag
  }

  status(): ModelStatus {
    const { clock, neighbours, replica, follower, clients, leases } = this.#needs
    const { live, problem, history } = replica
    const id = live ? refOf(live.version).id : null
    const lag = this.measureLag()
    const isTolerated = this.#hasCaughtUp && !problem && clock.now() - (this.#behindSince ?? 0) < TOLERATED_LAG_MS
    return {
      seq: live?.version.seq ?? 0,
      id,
      checksum: live?.version.checksum ?? null,
      modelBytes: live?.version.modelBytes ?? 0,
      held: live?.place ?? null,
      lag,
      ready: clients.slowest?.id === id && neighbours.settled && !replica.isHalted && (lag === 0 || isTolerated),
      problem,
      transfer: follower.transfer,
      pins: Object.fromEntries([...history.pins].map(([name, version]) => [name, { ...version }])),
      leases: leases.count,
    }
  }
}
