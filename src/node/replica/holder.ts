// Where a model's live version is kept, as the rest of the node sees it.
import type { PieceReader } from '../../history/content/payload.js'
import type { ArrivingRoute } from '../../history/content/replay.js'
import type { VersionRecord } from '../../history/records/model-records.js'
import type { Path, WholeRoute } from '../../history/records/route.js'
import type { Pacing } from '../../weights/pacing.js'
import type { Block, Layout } from '../../weights/tensors/layout.js'
import type { HeldSource, Patch, PatchVisitor } from '../../weights/tensors/source.js'
import type { TypedTensors } from '../../weights/tensors/tensors.js'

/** What changed on the way from another version, in order. A span with no patch is to be read whole. */
export interface Step {
  /** That version's id. */
  from: string
  runs: readonly { run: Block; patch?: Patch }[]
}

/** A version whose weights are at hand. */
export interface Loaded {
  readonly version: VersionRecord
  readonly place: 'memory' | 'disk'
  /** Many may `read` or `scan` it at once. */
  readonly source: HeldSource
  /** While the holder remembers it. */
  readonly step?: Step
  /** Fails with `not_in_memory` for a version on disk. */
  tensors(): TypedTensors
}

/** Its weights do not change until it is released. */
export interface Opened extends Loaded {
  release(): void
}

/** Shuts readers out, and gives what lets them in again. */
export type Lock = () => Promise<() => void>

/** The next version, prepared beside the live one. Discard it in the end, committed or not. */
export interface Staged {
  /** Gives how many milliseconds it held the lock. */
  commit(version: VersionRecord, lock: Lock): Promise<number>
  discard(): void
}

export interface Staging extends Staged {
  put: PatchVisitor
  /** Where a run's bytes may be written in place of being put, if all of them go to new arrays. */
  placeOf?(run: Block): Uint8Array
  /** Call it once all has been put. It does all that is left which could be refused for want of room. */
  prepare(blockSums: BigUint64Array): Promise<void>
}

export interface OpenOptions extends Omit<Pacing, 'clock'> {
  /** The caller needs `tensors`. */
  inMemory?: boolean
  /** Every read is a copy, and in return later versions cost only their patches, where they would copy tensors. */
  isLight?: boolean
  /** Background work, which others may wait for when room is short. */
  isBrief?: boolean
  /** Memory that the caller needs next. It goes to disk, where it can, rather than take that. */
  leavesFree?: number
}

/** Whatever it cannot find room for, it refuses with `over_budget`. `purpose` begins that message. */
export interface Holder {
  readonly live: Loaded | undefined
  /** While the live version is being written to it is not whole, and the lock is taken. */
  readonly isWhole: boolean
  /** Whether the live version could give its room to the next. */
  readonly mayOverwrite: boolean
  /** Whether a whole copy of this size fits beside the live version. */
  fitsBeside(modelBytes: number): boolean
  /** Throws unless it fits at all, if need be in the live version's place. */
  requireRoom(modelBytes: number, purpose: string): void
  /** The live version. */
  open(options?: OpenOptions): Opened
  /** Another version, which does not go live, as the live one with patches on top. */
  openAlong(path: Path, read: PieceReader, options: OpenOptions, purpose: string): Promise<Opened>
  /** The same from a whole copy. */
  rebuild(route: WholeRoute, read: PieceReader, options: OpenOptions, purpose: string): Promise<Opened>
  /** A change to the live version. A caller that `canOverwrite` does that, if this is refused and the holder may. */
  stageDelta(purpose: string, options?: { canOverwrite: boolean }): Promise<Staging>
  stageWhole(layout: Layout, purpose: string): Promise<Staging>
  stageRoute(route: ArrivingRoute, read: PieceReader, purpose: string): Promise<Staged>
  /** As a commit, for a way that is known to be sound, where nothing can be staged. A failure may leave nothing live. */
  overwrite(way: WholeRoute | Path, read: PieceReader, lock: Lock, purpose: string): Promise<number>
  /** Frees the live version's `step`. */
  forgetStep(): void
  /** Leaves no version live. */
  vacate(): void
}
