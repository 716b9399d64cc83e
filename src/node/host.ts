import type { PrivateKey } from '@libp2p/interface'
import type { Cut } from '../history/content/write-payload.js'
import type { DataFolder } from '../history/folder/data-folder.js'
import type { Listing } from '../history/records/piece-list.js'
import type { Sharing } from '../weights/memory/arrays.js'
import type { Workers } from '../weights/patch/jobs.js'
import type { Bucket } from './archive/bucket.js'
import type { Seed } from './follow/seeder.js'
import type { Transport } from './mesh/transport.js'
import type { Env } from './runtime/env.js'

/** All that a node touches outside itself. It is real in create-node.ts, and simulated in the simulator. */
export interface Host {
  env: Env
  workers: Workers
  /** Present if live arrays are to be in shared memory, for the workers. */
  sharing?: Sharing
  /** Whether no caller needs a model's arrays, as in a daemon, so that one in memory may move to disk. */
  mayMoveToDisk?: boolean
  /** How many local clients must hold a version before the node counts as having it. */
  minClients?: number
  /** The node acks nothing until `daemonAttached` is called, since a mirror or an engine may not have it yet. */
  awaitsDaemon?: boolean
  /** For hosts whose models are all small. */
  previewGrain?: Cut
  /** By model. */
  seeds?: ReadonlyMap<string, Seed>
  /** The same. */
  listing?: Listing
  transport: Transport
  /** The archive's. */
  bucket?: Bucket
  folder: Pick<DataFolder, 'files' | 'lost'>
  privateKey: PrivateKey
  /** Whether the node's key is lost when it stops. */
  ephemeral: boolean
  /** Ends what the host has opened, once the node has finished with it. */
  close(): Promise<void>
}
