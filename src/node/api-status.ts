// What `status()` gives. It is part of the contract in api.ts.
import type { ErrorCode } from '../errors.js'
import type { Role, VersionRef } from './api.js'

export interface Problem {
  code: ErrorCode
  message: string
  /** ISO 8601. */
  time: string
  model?: string
  peer?: string
}

export interface ModelStatus {
  /** The live version: 0 and `null` before the first. */
  seq: number
  id: string | null
  checksum: string | null
  modelBytes: number
  /** Where the live version is held. */
  held: 'memory' | 'disk' | null
  /** The newest version that is stored here. On a channel or under a hold, it is not the live one. */
  head: VersionRef | null
  /** This node's own versions that were the last to lose a fork since it started, newest first. */
  superseded: VersionRef[]
  /** Whether `hold` keeps this node where it is. */
  onHold: boolean
  channels: Record<string, VersionRef>
  /** Versions between the live one and this node's target: its channel's, or the best head that an online member has. */
  lag: number
  /** ISO 8601. Since when `lag` has been above 0 with no version going live. */
  behindSince: string | null
  /** Whether it has caught up, and every local client that follows the model holds it too. */
  ready: boolean
  /** Whether the node's own `ready` rests on it. A model that is only on its way here does not count. */
  required: boolean
  /** The local clients, engines and mirror that follow the model. */
  clients: {
    /** How many more the node needs. */
    lacking: number
    /** The version that they all have, and that this node acks. With none of them, the live one. */
    serving: VersionRef | null
    /** Whether one of them does not have the live version. */
    behind: boolean
    /** Why one could not load it. */
    failure: Problem | null
  }
  /** Why it is behind. */
  problem: Problem | null
  transfer: { seq: number; done: number; total: number } | null
  pins: Record<string, VersionRef>
  leases: number
}

export interface Absence {
  /** ISO 8601. The last sign of it. */
  since: string
  /**
   * `stopped`: it said goodbye. `disconnected`: its connection broke with no goodbye. `silent`: it stopped answering.
   * `unknown`: it went while this node was not running, or before this node joined.
   */
  cause: 'stopped' | 'disconnected' | 'silent' | 'unknown'
  /** What it served then. Across a restart of this node, up to 32 models are remembered. */
  models: Record<string, VersionRef>
}

/** A model that a member follows, and of which it does not serve its target. */
export interface MemberLag {
  model: string
  /** The `seq` that it serves, or 0, and the one that it should. */
  seq: number
  target: number
  lag: number
  /** Whether its store has reached the target, so that what is left is to load it. */
  isStored: boolean
  /** ISO 8601. Since when this node has known it to be behind with no progress. */
  since: string
}

export interface MemberStatus {
  peer: string
  /** What it calls itself, and the channel that it serves in place of the head. */
  name: string | null
  channel: string | null
  /** The models that it holds where they are. */
  holds: string[]
  role: Role
  /** The id of the ticket by which it joined. */
  ticket: string | null
  /** Whether it was started as such, and so is forgotten soon after it goes. */
  ephemeral: boolean
  online: boolean
  /** Whether this node has a connection of its own to it. */
  connected: boolean
  /** ISO 8601. It still counts as online, but has answered no survey since then, so all else here may be out of date. */
  silentSince: string | null
  /** It runs a release that cannot talk to this one. The older of the two must be upgraded. */
  otherRelease: 'older' | 'newer' | null
  /** `null` while it is online, and for a peer that has been allowed and never seen. */
  absence: Absence | null
  addresses: string[]
  models: Record<string, VersionRef & { lag: number }>
  /** While it is online. It includes models of which it has no version. */
  behind: MemberLag[]
  /** The problems that stood in its last report, one for each model. */
  faults: Problem[]
  /** What it last reported about itself, or what this node last held against it as a source. */
  lastError: Problem | null
}

export interface ArchiveStatus {
  location: string
  /** Why it cannot be read or written now, or what is wrong in it. */
  problem: Problem | null
  /** ISO 8601. When its index was last asked for. */
  lookedAt: string | null
  /** Its head as of then, and by how many versions that is behind this node's. */
  models: Record<string, { head: VersionRef | null; lag: number }>
  /** The rosters, channels, deletions and policies that this node has and it lacks. */
  lackingRules: number
  /** What is left of the copies that are under way. */
  pendingBytes: number
  /** Bytes since the node started. */
  traffic: { read: number; written: number }
}

export interface NodeStatus {
  peer: string
  name: string | null
  channel: string | null
  /** The owner's peer id. */
  mesh: string
  role: Role
  addresses: string[]
  /** Whether it serves a model, and each that it serves or follows by name is ready. */
  ready: boolean
  /** Whether it has yet to hear from a member, or to try in vain. */
  contacting: boolean
  /** Why it has no neighbour, if it has looked at its `via` in vain or has nowhere to look. */
  alone: Problem | null
  /** Why the mesh turns this node away, as after `revoke`. It stays ready with what it has. */
  shutOut: Problem | null
  archive: ArchiveStatus | null
  /** The models that it follows by name. `null` for all. */
  follows: string[] | null
  models: Record<string, ModelStatus>
  /** The other members. */
  peers: MemberStatus[]
  memory: { used: number; budget: number }
  /** Without a data folder, the store is in memory. */
  disk: { used: number; reserved: number; budget: number }
  /** Bytes on WeightSync streams since the node started. */
  traffic: { sent: number; received: number }
  /** Up to 50, newest first. The oldest of the commonest model and code make room. */
  problems: Problem[]
}
