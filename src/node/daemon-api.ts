// What the daemon needs of a node beyond the public API. Not exported from the package.
import type { Ack } from '../framing/ack.js'
import type { Block, Layout } from '../weights/tensors/layout.js'
import type { Patch, TensorSource, VersionSource } from '../weights/tensors/source.js'
import type {
  ContributeOptions,
  Contribution,
  Lease,
  Model,
  Problem,
  ProgressOptions,
  Published,
  PublishOptions,
  Version,
  VersionRef,
  VersionSelector,
  WaitOptions,
  WeightSyncNode,
} from './api.js'

/** A process that keeps its own copy of a model. Until it is closed, the node is only as far along as it is. */
export interface AttachedClient {
  /** `null` if it has lost what it had. */
  holds(version: VersionRef | null): void
  /** It could not load this version. The message reaches `status` and whoever waits, until it holds that version. */
  fails(version: VersionRef, message: string): void
  close(): void
}

/**
 * Visits the runs that differ, in the layout's order. Each is whole spans of an untied tensor. One with no patch is one
 * span, and is to be read from the version. A patch has no `origin`, and lasts until `visit` has settled.
 */
export type Changes = (visit: (run: Block, patch: Patch | undefined) => unknown) => Promise<void>

/** A version's weights, whether they are in memory or on disk. They stay as they are until it is released. */
export interface OpenVersion extends Pick<Lease, 'version' | 'files' | 'release'> {
  /** Any number may read it at once. Use its `scan` to go through much of it. */
  readonly source: TensorSource & VersionSource
  /** The same for versions whose companion files are. */
  readonly filesId: string
  /** What each block sums to. Together they give the version's checksum. */
  sums(): Promise<BigUint64Array>
  /**
   * What turns another version into this one, at a cost in proportion to the change. Nothing, if the stored deltas do
   * not lead from there to here, as when the layouts differ.
   */
  changesSince(id: string): Promise<Changes | undefined>
}

export interface HostedModel extends Model {
  /** As `read`, for a model of any size. */
  readSource<T>(
    callback: (live: Pick<OpenVersion, 'version' | 'source'>) => T | Promise<T>,
    options?: WaitOptions,
  ): Promise<T>
  /** As `checkout`, for a model of any size. */
  open(selector?: VersionSelector, options?: ProgressOptions): Promise<OpenVersion>
  /**
   * Reads the source once, in the order of the head's layout. Its patches are changes to the version whose id is
   * `since`, and it fails with `head_moved` unless that is the head.
   */
  publishFrom(source: TensorSource, options?: PublishOptions & { since?: string }): Promise<Published>
  contributeFrom(source: TensorSource, options: ContributeOptions): Promise<Contribution>
  /** One that `isDaemons`, such as the mirror, does not count toward `minClients`. */
  attach(options?: { isDaemons?: boolean }): AttachedClient
  /** As a follower's `lag`, for a client that holds this version. */
  lagOf(held: VersionRef | undefined): number
  /** What a publish builds on. On a channel or under a hold, it is not the version that is served. */
  readonly head: { version: Version; layout: Layout | undefined } | undefined
  /** The versions that pins and channels name. */
  readonly named: Record<'pins' | 'channels', ReadonlyMap<string, VersionRef>>
}

/** Counts what a client's upload makes the daemon keep against the node's budgets. Release it in the end. */
export interface UploadRoom {
  /** Once. It waits for other uploads, if that could make room. */
  takeMemory(bytes: number): Promise<void>
  takeDisk(bytes: number): Promise<void>
  release(): Promise<void>
}

export interface HostedNode extends WeightSyncNode {
  /** Fires if another host takes the data folder over. The node then stops by itself. */
  readonly folderLost: AbortSignal | undefined
  /** Reclaims spare versions until the store's disk has this much free, as far as it can. */
  freeDisk(bytes: number): Promise<void>
  /** For a node that `awaitsDaemon`. */
  daemonAttached(): void
  /** From now on it acks nothing new, since its clients leave without the versions that they lack. */
  daemonStopping(): void
  /** Shows a fault of the daemon's among the node's own problems. */
  report(error: unknown, about?: { model?: string }): void
  /** Adds the problems of an earlier run to the recent ones, and gives them all. */
  recall(earlier: Problem[]): Problem[]
  uploadRoom(signal: AbortSignal): UploadRoom
  model(name: string): HostedModel
  /** As `push`, for a payload that is not in memory. */
  pushFrom(address: string, length: number, chunks: AsyncIterable<Uint8Array>, options?: ProgressOptions): Promise<Ack>
}
