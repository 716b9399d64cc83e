// Where a model's live version is kept, as the rest of the node sees it.
import type { PieceReader } from '../../history/content/payload.js'
import type { ArrivingRoute } from '../../history/content/replay.js'
import type { VersionRecord } from '../../history/records/model-records.js'
import type { Route, WholeRoute } from '../../history/records/route.js'
import type { BlockChange } from '../../weights/codecs/block-codec.js'
import type { Pacing } from '../../weights/pacing.js'
import type { Change } from '../../weights/patch/change.js'
import type { Block, Layout } from '../../weights/tensors/layout.js'
import type { TensorSource, VersionSource } from '../../weights/tensors/source.js'
import type { TypedTensors } from '../../weights/tensors/tensors.js'

/** A version whose weights are at hand. */
export interface Loaded {
  readonly version: VersionRecord
  readonly place: 'memory' | 'disk'
  /** May be read in any order, and by many at once. */
  readonly source: TensorSource & VersionSource
  /** Fails with `not_in_memory` for a version on disk. */
  tensors(): TypedTensors
}

/** Its weights do not change until it is released. */
export interface Opened extends Loaded {
  release(): void
}

/** Shuts readers out, and gives what lets them in again. */
export type Lock = () => Promise<() => void>

/** What a commit did. */
export interface Switch {
  before: { version: VersionRecord; hashes: BigUint64Array } | undefined
  lockMs: number
  /** The changed units of each tensor for which they are known. */
  sparseChanges(): Map<string, Change> | undefined
  /** The same, where they lie on disk. Call it while the version is live, and release them in the end. */
  filedChanges?(): { of(name: string): Promise<Change>; release(): void }
}

/** The next version, prepared beside the live one. Discard it in the end, committed or not. */
export interface Staged {
  readonly hashes: BigUint64Array
  /** Does all that is left which could be refused for want of room. */
  prepare(): Promise<void>
  commit(version: VersionRecord, lock: Lock): Promise<Switch>
  discard(): void
}

export interface Staging extends Staged {
  /** Takes every block, in order and in runs. New bytes are not needed once this call has returned. */
  put(run: Block, hashes: readonly bigint[], change: BlockChange): Promise<void> | void
}

export interface RebuildOptions extends Omit<Pacing, 'clock'> {
  /** The caller needs `tensors`. */
  inMemory?: boolean
  /** Memory that the caller needs next. It goes to disk, where it can, rather than take that. */
  leavesFree?: number
}

export interface DeltaOptions {
  /** The caller does that, if this is refused and the holder `mayOverwrite`. */
  canOverwrite?: boolean
  /** The result need not be the live version's child. */
  isJump?: boolean
}

/** Whatever it cannot find room for, it refuses with `over_budget`. `purpose` begins that message. */
export interface Holder {
  readonly live: Loaded | undefined
  /** While the live version is being overwritten it is not whole, and the lock is taken. */
  readonly isWhole: boolean
  /** Whether the live version could give its room to the next. */
  readonly mayOverwrite: boolean
  /** Whether a whole copy of this size fits beside the live version. */
  fitsBeside(modelBytes: number): boolean
  /** Throws unless it fits at all, if need be in the live version's place. */
  requireRoom(modelBytes: number, purpose: string): void
  /** The live version. A `brief` use is background work, which others may wait for when room is short. */
  open(options?: { brief: boolean }): Opened
  /** Another version, which does not go live. */
  rebuild(route: WholeRoute, read: PieceReader, options: RebuildOptions, purpose: string): Promise<Opened>
  /** A change to the live version. */
  stageDelta(purpose: string, options?: DeltaOptions): Promise<Staging>
  stageWhole(layout: Layout, purpose: string): Promise<Staging>
  stageRoute(route: ArrivingRoute, read: PieceReader, purpose: string): Promise<Staged>
  /** For a route that is known to be sound, where nothing can be staged. After a failure there may be no live version. */
  overwrite(route: Route, read: PieceReader, lock: Lock, purpose: string): Promise<Switch>
  /** Takes another holder's live version for its own. They share its weights until either changes them. */
  adopt(loaded: Loaded): void
  /** Leaves no version live. */
  vacate(): void
}
