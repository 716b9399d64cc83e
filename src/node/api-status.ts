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
  /** Whether `hold` keeps this node where it is. */
  onHold: boolean
  channels: Record<string, VersionRef>
  /** Versions between the live one and this node's target: its channel's, or the best head that an online member has. */
  lag: number
  /** Whether it has caught up, and every local client that follows the model holds it too. */
  ready: boolean
  /** Why it is behind. */
  problem: Problem | null
  transfer: { seq: number; done: number; total: number } | null
  pins: Record<string, VersionRef>
  leases: number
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
  online: boolean
  /** Whether this node has a connection of its own to it. */
  connected: boolean
  addresses: string[]
  models: Record<string, VersionRef & { lag: number }>
  /** What it last reported about itself, or what this node last held against it as a source. */
  lastError: Problem | null
  /** The models whose folders its release cannot rebuild. Only there if it follows any, and this node holds them. */
  tooOldFor?: string[]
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
  models: Record<string, ModelStatus>
  /** The other members. */
  peers: MemberStatus[]
  memory: { used: number; budget: number }
  /** Without a data folder, the store is in memory. */
  disk: { used: number; reserved: number; budget: number }
  /** Bytes on WeightSync streams since the node started. */
  traffic: { sent: number; received: number }
  /** The last 50, newest first. */
  problems: Problem[]
}
