import type { Copier } from '../archive/copier.js'
import type { Controls } from '../channels/controls.js'
import type { Retirement } from '../channels/retirement.js'
import type { Target } from '../channels/target.js'
import type { Following } from '../follow/following.js'
import type { Announcer } from '../publish/announcer.js'
import type { Publisher } from '../publish/publisher.js'
import type { Rounds } from '../rounds/rounds.js'
import type { Repair } from '../upkeep/repair.js'
import type { Signatures } from '../upkeep/signatures.js'
import type { Snapshots } from '../upkeep/snapshots.js'
import type { Readiness } from './readiness.js'

/** Where calls and news enter one model. Only this folder sees the list: nothing on it knows of the list. */
export interface ModelServices extends Following, Rounds {
  target: Target
  retirement: Retirement
  controls: Controls
  publisher: Publisher
  announcer: Announcer
  snapshots: Snapshots
  signatures: Signatures
  repair: Repair
  readiness: Readiness
  copier: Copier | undefined
}
