import { hasCode } from '../../errors.js'
import { routeBytes, streamRoute } from '../../history/content/replay.js'
import { nameOf, payloadOf, type VersionRecord } from '../../history/records/model-records.js'
import { idOf } from '../../history/records/record.js'
import { endOf, onward, piecesOf, type Route, stepTo, type WholeRoute } from '../../history/records/route.js'
import type { Reservation } from '../../history/store/reservation.js'
import { eachBlock } from '../../weights/pacing.js'
import { stagedIfRoom, stagePath } from '../replica/loading.js'
import type { Turn } from '../replica/replica.js'
import type { Transfer } from '../transfer/transfer.js'
import type { FollowNeeds } from './following.js'
import type { Previewed } from './preview.js'

export interface Arrival {
  transfer: Transfer
  reservation: Reservation
  /** The records that the log may lack, oldest first. */
  lineage: readonly VersionRecord[]
  /** Whether a version may still become the head. */
  improves(version: VersionRecord): boolean
  /** What was done for the version with this id before it was signed. */
  previewed?: Previewed & { id: string }
}

/** What the log gains with a version that is built from a whole copy: all that leads to it, not only its route. */
export function recordsUpTo(lineage: readonly VersionRecord[], version: VersionRecord): VersionRecord[] {
  return [...lineage.filter(({ seq }) => seq < version.seq), version]
}

/**
 * Turns pieces into versions as they arrive. A version is proved to give the signed weights before it is stored: by
 * staging it beside the live one, or where there is no memory for that, by decoding it and keeping nothing.
 * On a channel or under a hold a delta is only stored, and is proved when a version that needs it is served.
 */
export class Applier {
  readonly #needs: FollowNeeds

  constructor(needs: FollowNeeds) {
    this.#needs = needs
  }

  /** Deltas go live one by one, so that a follower which cannot keep up still moves on. */
  async apply(route: Route, arrival: Arrival): Promise<void> {
    const { identity, replica } = this.#needs
    if (route.base) return this.#rebuild(route, arrival)
    for (const version of route.deltas) {
      // A writer must not keep its own publishes waiting on the network. Others decode as the pieces come.
      if (identity.role === 'writer') await arrival.transfer.stored(payloadOf(version))
      const stepOrMend = (turn: Turn): Promise<boolean> =>
        this.#step(version, arrival, turn).catch(async (error: unknown) => {
          if (hasCode(error, 'checksum_mismatch', 'malformed') && (await turn.mend()))
            return this.#step(version, arrival, turn)
          throw error
        })
      if (!(await replica.inTurn(stepOrMend))) return
    }
  }

  /** Says whether the version was still the next. */
  async #step(version: VersionRecord, { transfer, reservation, previewed }: Arrival, turn: Turn): Promise<boolean> {
    const { replica, holder } = this.#needs
    const { current, atHand } = replica
    if (!atHand || idOf(atHand) !== version.parent) return false
    const ahead = previewed?.id === idOf(version) && previewed.base === current ? previewed : undefined
    const staged =
      current && (ahead?.staged ?? (await stagePath(holder, onward([version]), transfer.read, this.#needs.coding)))
    try {
      await transfer.stored(payloadOf(version))
      await turn.advance({
        records: [version],
        route: stepTo(version),
        staged,
        reservation,
        fetchedBytes: transfer.takeCount() + (ahead?.fetchedBytes ?? 0),
      })
      return true
    } finally {
      staged?.discard()
    }
  }

  /** Builds the weights aside, and makes live only the newest version that it reaches. */
  async #rebuild(route: WholeRoute, arrival: Arrival): Promise<void> {
    const { replica, serving, holder } = this.#needs
    const { transfer, reservation, lineage, improves, previewed } = arrival
    const { base, snapshot } = route
    const ahead = previewed?.id === idOf(base) && !snapshot ? previewed : undefined
    let reached: WholeRoute = { ...route, deltas: [] }
    let shortfall: unknown
    async function* deltas(): AsyncIterable<VersionRecord> {
      await transfer.stored(payloadOf(base, snapshot?.pieces))
      for (const delta of route.deltas) {
        shortfall = await transfer.stored(payloadOf(delta)).catch((error: unknown) => error)
        if (shortfall) return
        yield delta
        reached.deltas.push(delta)
      }
    }
    const stage = () => holder.stageRoute({ ...route, deltas: deltas() }, transfer.read, `Loading ${nameOf(base)}`)
    const staged = serving.isApart ? undefined : (ahead?.staged ?? (await stagedIfRoom(holder, stage())))
    try {
      if (!staged) reached = await this.#checkRoute(route, transfer)
      // A piece that was found damaged on the way is being stored again.
      await transfer.stored(piecesOf(reached))
      const version = endOf(reached)
      const records = recordsUpTo(lineage, version)
      await replica.inTurn(async (turn) => {
        const fetchedBytes = transfer.takeCount() + (ahead?.fetchedBytes ?? 0)
        if (improves(version)) await turn.advance({ records, route: reached, staged, reservation, fetchedBytes })
      })
    } finally {
      staged?.discard()
    }
    if (shortfall) throw shortfall
  }

  async #checkRoute(route: WholeRoute, transfer: Transfer): Promise<WholeRoute> {
    const { stopped, inTransit } = this.#needs
    await transfer.stored(piecesOf(route))
    const source = await streamRoute(route, transfer.read)
    const giveBack = await inTransit.takeInTurn(routeBytes(route), `Checking ${nameOf(endOf(route))}`, stopped)
    await eachBlock(source.layout, this.#needs.coding, source.readBlock).then(source.finish).finally(giveBack)
    return route
  }
}
