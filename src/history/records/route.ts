// The ways to a version's weights.
import { type PieceRef, payloadOf, type SnapshotRecord, type VersionRecord } from './model-records.js'

/** A whole copy of `base`, then deltas in order. */
export interface WholeRoute {
  base: VersionRecord
  /** Absent when `base` is whole itself. */
  snapshot?: SnapshotRecord
  deltas: VersionRecord[]
}

/** One or more deltas onto weights that are at hand. */
export interface DeltaRoute {
  base: undefined
  snapshot?: undefined
  deltas: VersionRecord[]
}

export type Route = WholeRoute | DeltaRoute

/** From one version to another by deltas alone: back to an ancestor of both, newest first, and then on from that. */
export interface Path {
  undone: readonly VersionRecord[]
  done: readonly VersionRecord[]
  to: VersionRecord
}

/** Along one delta or more. */
export const onward = (done: readonly VersionRecord[]): Path => ({ undone: [], done, to: done[done.length - 1] })

/** A version on the way back, and what of it can be used. */
export interface Waypoint {
  version: VersionRecord
  snapshots: readonly SnapshotRecord[]
  hasPayload: boolean
}

/** Every route to the first waypoint, shortest first. `atHand` is the id of a version that deltas may start from. */
export function* routesBack(waypoints: Iterable<Waypoint>, atHand?: string): Generator<Route> {
  const passed: VersionRecord[] = []
  for (const { version, snapshots, hasPayload } of waypoints) {
    const isNext = hasPayload && version.delta !== null && version.parent === atHand
    if (isNext) yield { base: undefined, deltas: [version, ...passed.toReversed()] }
    for (const snapshot of snapshots) yield { base: version, snapshot, deltas: passed.toReversed() }
    if (!hasPayload) return
    if (!version.delta) return yield { base: version, deltas: passed.toReversed() }
    passed.push(version)
  }
}

/** By the version's own pieces alone. */
export const stepTo = (version: VersionRecord): Route =>
  version.delta ? { base: undefined, deltas: [version] } : { base: version, deltas: [] }

export function endOf({ base, deltas }: Route): VersionRecord {
  return deltas.at(-1) ?? (base as VersionRecord)
}

export function piecesOf({ base, snapshot, deltas }: Route): PieceRef[] {
  return [...(base ? payloadOf(base, snapshot?.pieces) : []), ...deltas.flatMap((delta) => payloadOf(delta))]
}

/** The versions whose own pieces the route reads. */
export function payloadsOf({ base, snapshot, deltas }: Route): VersionRecord[] {
  return base && !snapshot ? [base, ...deltas] : deltas
}
