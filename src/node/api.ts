// The contract of a node. All of it is exported, and supported in every later release.
/// <reference lib="esnext.disposable" preserve="true" />
import type { MessagePort } from 'node:worker_threads'
import type { PrivateKey, TypedEventTarget } from '@libp2p/interface'
import type { ErrorCode, WeightSyncError } from '../errors.js'
import type { Ack } from '../framing/ack.js'
import type { MergeStrategy } from '../weights/merge/merge.js'
import type { TensorsInput, TypedTensors } from '../weights/tensors/tensors.js'
import type { NodeStatus, Problem } from './api-status.js'

export type * from './api-status.js'

export type Role = 'reader' | 'learner' | 'writer'

/** A training step: a number, or a bigint when it is past 2^53. */
export type Step = number | bigint

export interface VersionRef {
  seq: number
  id: string
}

/** A `seq` on the current branch, an id or its start, or a version. */
export type VersionSelector = number | string | VersionRef

export interface Version extends VersionRef {
  model: string
  parent: string | null
  kind: 'publish' | 'merge' | 'rollback'
  /** The peer that signed it. */
  author: string
  /** The peer whose push the author signed. */
  pushedBy?: string
  step?: Step
  /** ISO 8601, by the author's clock. */
  time: string
  metadata: Record<string, string>
  checksum: string
  /** What an up-to-date follower fetches. */
  bytes: number
  /** The size of the weights. */
  modelBytes: number
  /** How many elements differ from the parent's, and the L2 norm of the floats' movement. Absent for a whole copy. */
  changedElements?: number
  movement?: number
  /** The names of the companion files. */
  files: string[]
  /** The version whose content a rollback restored. */
  restores?: VersionRef
  /** The version that its run went back to. The `seq` is 0 if it started over. */
  resumes?: VersionRef
  /** The version that a whole copy was started from, and what a follower that holds that version fetches. */
  base?: VersionRef & { model: string; bytes: number }
  merge?: {
    strategy: MergeStrategy
    contributors: Contributor[]
    mergedElements: number
    norm: number
    /** The outer optimiser's step, unless the round was a plain one. */
    outer?: { lr: number; momentum: number }
    /** Whether its momentum and remainders went on from the merge before. Absent if it has none. */
    state?: 'carried' | 'afresh'
  }
}

/** A contribution, as a round or a merge lists it. */
export interface Contributor {
  id: string
  learner: string
  samples: number
  /** How many versions with other weights came after its base. The oldest merges do not say. */
  staleness?: number
  metrics?: Record<string, number>
  /** Only its largest changes were sent. */
  lossy?: true
}

export interface Progress {
  phase: 'read' | 'encode' | 'fetch' | 'rebuild' | 'write' | 'wait'
  /** Bytes, or members while waiting. */
  done: number
  total: number
}

export interface WaitOptions {
  signal?: AbortSignal
}

export interface ProgressOptions extends WaitOptions {
  onProgress?: (progress: Progress) => void
}

export interface AckOptions extends ProgressOptions {
  /** Waits for the model's followers that are there, each until it is at its own target or has said goodbye. */
  wait?: boolean
  /** Waits for this many followers, or for those with these names or peer ids. */
  waitFor?: number | string[]
  /**
   * Milliseconds, default 5 minutes. Then fails with `timeout`, and `details` of `{ seq, id, bytes, acks, laggards }`.
   * It fails sooner, with `not_serving`, if an engine or a client that it waits for cannot load the version or if
   * no follower can ack, and with `unsupported_version` once only members of another release are left.
   */
  timeout?: number
}

export interface PublishOptions extends AckOptions {
  step?: Step
  /** Waits as `wait` or `waitFor` does, but one of this many versions before will do too, unless it was abandoned. */
  maxLag?: number
  /** The version that these weights were trained from, if not the head. Those after it are abandoned, and with 0 all. */
  resumes?: VersionSelector
  metadata?: Record<string, string>
  /** Companion files by relative path. Left out, the head's are kept. */
  files?: ReadonlyMap<string, Uint8Array>
  /** Adds `files` to the head's, in place of replacing them all. */
  keepFiles?: boolean
  /** Fails with `head_moved` unless this is the node's head. 0 expects no version yet. */
  expect?: VersionSelector
  /** `MODEL` or `MODEL@VERSION`. If this version is a whole copy, those who hold that one fetch only the difference. */
  base?: string
  /** Allows names, shapes or dtypes that differ from the head's. */
  newLayout?: boolean
  /** Updates the tensors that are given and keeps the rest. */
  partial?: boolean
  /** Prefixes of names to leave out of `missing` and `unexpected`. */
  ignore?: string[]
  /** Casts floats on the way in. */
  dtype?: 'BF16' | 'F16' | 'F32' | 'bf16' | 'f16' | 'f32'
  /** Names of tensors that `dtype` leaves as they are. `*` matches any run of characters. */
  keepDtype?: readonly string[]
  /** Allows NaN or infinity in a tensor that had none. */
  allowNonFinite?: boolean
  /** The full names of tensors that are no parameters, for rounds to treat so. With none, the head's are kept. */
  buffers?: readonly string[]
}

/** A follower's report on a version. `from` is the version's author, and `peer` the follower. */
export type FollowerAck = Ack & { peer: string }

export interface Laggard {
  peer: string
  name: string | null
  seq: number
  code: ErrorCode
  reason: string
}

export interface Published extends Version {
  acks: FollowerAck[]
  /** After a partial publish: the head's tensors that were not given, and the given ones that the head lacks. */
  missing: string[]
  unexpected: string[]
  /** This node's own versions that have lost a fork since its last publish, newest first. */
  superseded: VersionRef[]
}

export interface PromoteOptions extends AckOptions {
  /** By default the head. */
  at?: VersionSelector
}

export interface Promoted extends Version {
  channel: string
  /** Where the channel pointed before. */
  previous: VersionRef | null
  acks: FollowerAck[]
}

export interface Promotion {
  /** `null` where the channel was cleared. */
  version: VersionRef | null
  /** The writer's peer id. */
  by: string
  /** ISO 8601, by that writer's clock. */
  time: string
}

export interface Channel {
  name: string
  version: VersionRef | null
  /** The last 32, newest first. */
  promotions: Promotion[]
}

export interface Deleted {
  model: string
  /** The head that it had. */
  last: VersionRef
  /** This node's pins, whose versions stay. */
  pins: string[]
}

export interface LogEntry extends Version {
  retained: boolean
  pins: string[]
  /** The channels that point at it now. */
  channels: string[]
  /** When channels were pointed at it, newest first. */
  promotions: (Omit<Promotion, 'version'> & { channel: string })[]
}

export interface View {
  tensors: TypedTensors
  version: Version
}

/** An immutable version. After `release()`, every member but `version` and `release` throws `released`. */
export interface Lease extends Readonly<View>, Disposable {
  /** The companion files. */
  files(): Promise<Map<string, Uint8Array>>
  /** A copy of one file by its path in the model's folder: a companion, or one that travels as bytes, such as ONNX. */
  file(path: string): Promise<Uint8Array>
  release(): void
}

export interface FollowOptions extends WaitOptions {
  /** Runs after each update, once the lock is free. The node acks the version when it has settled. */
  onVersion?: (version: Version) => unknown
  /** Takes the names that both sides have. */
  partial?: boolean
  /** Skips what the round policy excludes. */
  keepLocal?: boolean
}

/** Keeps the caller's own arrays at the live version. Until it is closed, the node is only as far along as it is. */
export interface Follower extends Disposable {
  /** What the arrays hold. */
  readonly version: Version | undefined
  /** Why it is not keeping up. */
  readonly error: WeightSyncError | undefined
  /** By how many versions the arrays are behind the newest that the node has heard of, or its channel's or hold's. */
  readonly lag: number
  /** Keeps updates out until the callback's promise settles. It waits for the first version, and for `lag <= maxLag`. */
  read<T>(callback: (version: Version) => T | Promise<T>, options?: WaitOptions & { maxLag?: number }): Promise<T>
  /** As the model's. It rejects with `error` if the arrays cannot take that version. */
  waitFor(version: VersionSelector, options?: WaitOptions): Promise<Version>
  /** The arrays keep their version. */
  close(): void
}

export interface Update {
  version: Version
  /** Copies of the tensors that differ from the last update's, each whole. At first, all of them. */
  changed: TypedTensors
}

export interface ContributeOptions
  extends ProgressOptions,
    Pick<PublishOptions, 'dtype' | 'keepDtype' | 'partial' | 'buffers'> {
  base: VersionSelector
  /** Default 1. */
  samples?: number
  /** Up to 16 finite numbers, such as its loss, which the round and the log show. */
  metrics?: Record<string, number>
  /** Resolves once merged, and rejects with the writer's reason if refused. */
  wait?: boolean
  /** Milliseconds to wait for a writer's ack (default 1 minute), or with `wait` for the merge (default: the round's deadline and 5 minutes). */
  timeout?: number
}

export interface Contribution {
  id: string
  bytes: number
  /** `queued`: stored here, and offered until a writer answers. `received`: a writer has stored it. */
  status: 'queued' | 'received' | 'merged'
  /** The version that lists it, once merged. */
  version?: VersionRef
  /** Only its largest changes were sent, as the policy's `topK` asks. */
  lossy?: true
}

export interface RoundPolicy {
  /** Distinct learners that close a round. `null` is every learner that has been online since it opened. */
  quorum: number | null
  /** Milliseconds from a round's first contribution to its close. */
  deadline: number
  strategy: MergeStrategy
  /** The share that `trimmed-mean` cuts from each end. */
  trim: number
  maxStaleness: number
  maxNorm: number | null
  /** Names of tensors that are never merged. `*` matches any run of characters. */
  exclude: string[]
  /** Writers in the order in which they merge. Others come after, by peer id. */
  writers: string[]
  /** Milliseconds that each writer waits longer than the one before. */
  takeover: number
  /** With fewer learners nothing is merged, even at the deadline. */
  minimum: number
  /** Milliseconds that a round which has its quorum waits for the other learners that are online. */
  grace: number
  /** A contribution's weight is multiplied by this for each version that it is behind. */
  staleWeight: number
  /** Lossy: learners send only this share of their changes, and carry the rest forward. */
  topK: number | null
  /** What is carried forward is multiplied by this in each round. */
  topKDecay: number
  /** The rate and Nesterov momentum of the outer optimiser. 1 and 0 give the plain result. */
  outerLr: number
  outerMomentum: number
  /** The plain rounds that come first, after weights are published. */
  outerWarmup: number
  /** Names of tensors that are no parameters, which `topK` and the outer optimiser leave alone. */
  buffers: string[]
}

export interface Round {
  policy: RoundPolicy
  /** The writer that will merge, and whose view this is. `null` when none is in reach. */
  writer: string | null
  base: VersionRef | null
  quorum: number
  contributions: Contributor[]
  /** The learners that it waits for. */
  missing: string[]
  /** The learners whose last work for it was refused. */
  refused: { learner: string; code: ErrorCode; message: string }[]
  /** ISO 8601. `null` before the first contribution. */
  closesAt: string | null
}

export interface VersionEvent {
  version: Version
  /** The tensors that differ from the version that was live before. */
  changed: string[]
  /** Whether the version that was live before is not an ancestor of this one. */
  forked: boolean
}

export interface ModelEvents {
  /** After the lock is released. */
  version: CustomEvent<VersionEvent>
  /** Versions that this node signed have lost to another branch. */
  superseded: CustomEvent<{ lost: Version[]; head: Version }>
  /** The model has been deleted, and has no version here any more. */
  deleted: CustomEvent<{ model: string }>
  /** Bytes of a version that is being fetched. */
  progress: CustomEvent<Progress>
}

export interface Model extends TypedEventTarget<ModelEvents> {
  readonly name: string
  /** The live version, if there is one yet. */
  readonly version: Version | undefined
  publish(tensors: TensorsInput, options?: PublishOptions): Promise<Published>
  rollback(version: VersionSelector, options?: AckOptions & Pick<PublishOptions, 'expect'>): Promise<Published>
  /** Resolves once the live version is this one or a descendant. A number means at least that `seq`. */
  waitFor(version: VersionSelector, options?: WaitOptions): Promise<Version>
  /** Holds the lock until the callback's promise settles. The arrays are read-only, and valid only until then. */
  read<T>(callback: (view: View) => T | Promise<T>, options?: WaitOptions): Promise<T>
  /** Fills the caller's arrays, widening to f32 if they are. `keepLocal` skips what the round policy excludes. */
  copyTo(tensors: TensorsInput, options?: WaitOptions & { keepLocal?: boolean }): Promise<Version>
  /** Writes each version into the caller's arrays, as `copyTo` would. If there is one already, they hold it by then. */
  follow(tensors: TensorsInput, options?: FollowOptions): Promise<Follower>
  /** A version counts as held once the loop asks for the next. It skips to the newest, and ends when the node stops. */
  updates(options?: WaitOptions): AsyncIterableIterator<Update>
  /** A copy to train on. */
  draft(options?: WaitOptions): Promise<View>
  /** Leases a retained version; by default the live one. */
  checkout(version?: VersionSelector, options?: ProgressOptions): Promise<Lease>
  pin(version: VersionSelector, name: string): Promise<Version>
  unpin(name: string): Promise<void>
  /** The current branch, newest first; by default 50 versions. */
  log(options?: { limit?: number }): Promise<LogEntry[]>
  /** How many training versions lead from this one to the head, or `null` if it was abandoned. */
  staleness(version: VersionSelector): Promise<number | null>
  /** Points a channel at a version, for the whole mesh. It may go backwards. */
  promote(channel: string, options?: PromoteOptions): Promise<Promoted>
  /** Lets a channel's version be reclaimed. Nodes that serve the channel stay where they are. */
  clearChannel(channel: string, options?: WaitOptions): Promise<void>
  channels(): Channel[]
  /** Keeps this node at the version that it serves, across restarts too, until `resume`. */
  hold(options?: WaitOptions): Promise<Version>
  /** Says whether it was held. The node then moves on in the background. */
  resume(options?: WaitOptions): Promise<boolean>
  /** Retires the model from the whole mesh. Only pinned versions stay. */
  delete(options?: WaitOptions): Promise<Deleted>
  contribute(tensors: TensorsInput, options: ContributeOptions): Promise<Contribution>
  /** Changes the given fields of the merge policy, for the whole mesh. */
  setPolicy(changes: Partial<RoundPolicy>): Promise<RoundPolicy>
  round(options?: WaitOptions): Promise<Round>
  /** A port to transfer to a worker thread, for `openSharedModel`. Needs the node's `sharedMemory` option. */
  share(): MessagePort
}

export interface ReclaimReport {
  freed: number
  steps: {
    model: string | null
    what: 'orphans' | 'contribution' | 'delta' | 'snapshot'
    seq: number | null
    bytes: number
    versionsLost: number
  }[]
}

export interface NodeEvents {
  /** A version of any model went live. */
  version: CustomEvent<VersionEvent & { lockMs: number; fetchedBytes: number }>
  superseded: ModelEvents['superseded']
  deleted: ModelEvents['deleted']
  /** This writer has made a version the head of its archive. */
  archived: CustomEvent<{ version: Version }>
  member: CustomEvent<{ peer: string; role: Role; connected: boolean }>
  /** This node answered a push, or reported on a replicated version. */
  ack: CustomEvent<Ack>
  /** Every refusal, and every fault that the node works around. */
  problem: CustomEvent<Problem>
}

/** Where a former writer's work on a model ends. */
export interface Cutoff {
  model: string
  /** The newest version that stays good. `null` when no other member is known to have one. */
  kept: VersionRef | null
  /** The `seq` numbers past it that some member has reported. Those that the former writer signed are given up. */
  cut: { from: number; to: number } | null
}

export interface CutoffOptions {
  /** Called for each model before the call resolves, if a writer has lost the role. */
  onCutoff?: (cutoff: Cutoff) => void
}

export interface Forgotten {
  peer: string
  name: string | null
}

export interface Mirrored {
  version: Version
  /** The model's link, which each version moves. */
  path: string
  /** The folder of this version, which never changes. */
  folder: string
}

export interface WeightSync extends TypedEventTarget<NodeEvents> {
  readonly peer: string
  readonly mesh: string
  readonly role: Role
  /** Multiaddrs that end in this node's peer id. */
  readonly addresses: string[]
  model(name: string): Model
  /** Resolves once the `mirror` has the version that is live, or one after it. It waits for the first. */
  mirrored(model: string, options?: WaitOptions): Promise<Mirrored>
  /** Returns a ticket, which is a secret. `expires` is in milliseconds from now, default 24 hours. */
  invite(options?: { role?: Role; expires?: number | 'never' }): Promise<string>
  allow(peer: string | { toString(): string }, options?: Role | ({ role?: Role } & CutoffOptions)): Promise<void>
  /** Takes a peer id, a ticket, or a ticket's id. */
  revoke(peerOrTicket: string | { toString(): string }, options?: CutoffOptions): Promise<void>
  /** Has the mesh forget members that are offline: one by its id or name, or all that have been for so many milliseconds. */
  forget(whom: string | { toString(): string } | { offline: number }): Promise<Forgotten[]>
  /** One frame to one peer. A refusal is an ack too. */
  push(address: string | { toString(): string }, payload: Uint8Array, options?: ProgressOptions): Promise<Ack>
  /** Members that are no neighbours are shown as they were last heard of. */
  status(): NodeStatus
  /** Asks all members where they stand, for up to 2 s, and then gives the status. */
  survey(): Promise<NodeStatus>
  /** Reclaims until the store is within `target` bytes: by default its budget, with orphaned pieces gone. */
  gc(options?: { dryRun?: boolean; target?: number }): Promise<ReclaimReport>
}

export interface WeightSyncNode extends WeightSync, AsyncDisposable {
  /** Leaves no handle open. It then rejects if this writer's archive still lacks a version or a decision. */
  stop(): Promise<void>
}

export interface ServiceOptions {
  /** The data folder. Without one, everything is in memory. */
  dir?: string
  /** A ticket; or a member's address, for a peer that the owner has allowed. Without it, a new node founds a mesh. */
  join?: string
  /** Each is a HOST:PORT or a wss:// URL at which to look for members. With any, a node that finds none starts, and keeps looking. */
  via?: string[]
  /** An HTTP proxy's URL, for WebSockets and S3. By default HTTPS_PROXY, but for the hosts in NO_PROXY. */
  proxy?: string
  /** A folder or s3://BUCKET/PREFIX. A writer copies its versions there, and any node reads what no member has. */
  archive?: string
  /** Milliseconds for which a writer that stops goes on copying to its archive, default 10 minutes. */
  archiveTimeout?: number
  /** The others forget this node when it stops, or 5 minutes after it vanishes. Not for a mesh's owner. */
  ephemeral?: boolean
  /** Milliseconds for a first join to reach a member, default 30 s. */
  joinTimeout?: number
  /** What other members call this node. */
  name?: string
  /** Serves the versions that this channel names, in place of the heads. */
  channel?: string
  /** Keeps each model's live version in this folder, as a folder of its own. Acks wait for that. */
  mirror?: string
  /** Follows only these models. */
  models?: string[]
  /** Bytes. By default three quarters of the machine's memory. */
  maxMemory?: number
  /** Bytes. By default six times the models' size, and at least 1 GiB (64 MiB without a folder). */
  maxDisk?: number
  /** Default 256 MiB. */
  maxFrameBytes?: number
  /** Pieces being sent at once, default 8. */
  maxUploads?: number
  /** Bytes a second. */
  maxUploadRate?: number
  /** Milliseconds that an update waits for readers before it steps back and reports `pending`, default 5 s. */
  lockTimeout?: number
  /** Keeps live tensors in `SharedArrayBuffer`s. */
  sharedMemory?: boolean
  /** How many threads encode, decode and hash. By default 1, the node's own. With more, live tensors are shared memory. */
  threads?: number
}

export interface NodeOptions extends ServiceOptions, WaitOptions {
  /** Multiaddrs, or ws:// and wss:// URLs. By default a free port on loopback; empty to dial out only. */
  listen?: string[]
  /** The same, to give to others in place of those listened on. */
  announce?: string[]
  /** In PEM, for listening on wss://. */
  tls?: { cert: string | Buffer; key: string | Buffer }
  /** Finds members' current addresses on the local network. */
  mdns?: boolean
  /** Ed25519 or secp256k1. By default the folder's key, or a new one. */
  privateKey?: PrivateKey
}
