// Wires the parts that serve one model. assemble.ts calls it, and gives it what all models share.

import type { Cut } from '../history/content/write-payload.js'
import type { JobQueue } from '../job-queue.js'
import { Copier } from './archive/copier.js'
import type { DecisionCopier } from './archive/decision-copier.js'
import { Controls } from './channels/controls.js'
import { Retirement } from './channels/retirement.js'
import { Target } from './channels/target.js'
import { assembleFollowing, type FollowNeeds } from './follow/following.js'
import type { Seed } from './follow/seeder.js'
import type { RuleMaker } from './members/rule-maker.js'
import type { Mesh } from './mesh/mesh.js'
import { type EmitModel, type EmitNode, forwardEvents } from './model/events.js'
import { Readiness } from './model/readiness.js'
import type { ModelServices } from './model/services.js'
import { Acks } from './publish/acks.js'
import { Announcer } from './publish/announcer.js'
import { PreviewSender } from './publish/preview-sender.js'
import { Publisher } from './publish/publisher.js'
import { VersionMaker } from './publish/version-maker.js'
import { assembleHolding, type Holding, type HoldingNeeds } from './replica/holding.js'
import { positionOf } from './replica/position.js'
import type { Policies } from './rounds/policies.js'
import { assembleRounds } from './rounds/rounds.js'
import { TaskGroup } from './runtime/tasks.js'
import { Repair } from './upkeep/repair.js'
import { Signatures } from './upkeep/signatures.js'
import { Snapshots } from './upkeep/snapshots.js'

interface Shared
  extends Mesh,
    Omit<HoldingNeeds, 'tasks' | 'history' | 'coding' | 'fetchMissing'>,
    Omit<FollowNeeds, keyof Holding> {
  previewGrain: Cut
  ruleMaker: RuleMaker
  policies: Policies
  snapshotQueue: JobQueue
  seeds: ReadonlyMap<string, Seed> | undefined
  decisionCopier: DecisionCopier | undefined
  isInService(): boolean
  emitNode: EmitNode
}

export function assembleModel(name: string, shared: Shared, emitModel: EmitModel): ModelServices {
  const { clock, workers, changes, store, transfers, archive, decisionCopier } = shared
  const tasks = new TaskGroup(clock, shared.tasks)
  const holding = assembleHolding({
    ...{ ...shared, tasks, stopped: tasks.signal, history: store.history(name) },
    coding: { clock, workers, signal: tasks.signal },
    fetchMissing: (lost, signal) => transfers.fetchMissing(name, lost, signal),
  })
  const parts = { ...shared, ...assembleFollowing({ ...shared, ...holding }, shared.seeds?.get(name)) }
  const { replica, serving, clients } = parts

  const target = new Target(parts)
  const retirement = new Retirement({ ...parts, target })
  const maker = new VersionMaker({ ...parts, sender: new PreviewSender(parts) })
  const acks = new Acks({ ...parts, target })
  const publisher = new Publisher({ ...parts, maker, acks })
  const controls = new Controls({ ...parts, publisher, acks, retirement })
  const announcer = new Announcer({ ...parts, position: () => positionOf({ ...holding, target }, shared.authority) })

  const snapshots = new Snapshots(parts)
  const signatures = new Signatures({ ...parts, snapshots })
  const repair = new Repair({ ...parts, snapshots })
  const rounds = assembleRounds({ ...parts, maker })
  const readiness = new Readiness({ ...parts, target })
  const copier = archive && decisionCopier && new Copier({ ...parts, archive, decisionCopier })

  forwardEvents({ ...parts, retirement, copier, emitModel })
  const positionChanged = (): void => {
    announcer.soon()
    changes.notify()
  }
  serving.on('changed', positionChanged)
  clients.on('changed', positionChanged)
  snapshots.on('changed', positionChanged)
  snapshots.on('changed', () => retirement.soon())
  signatures.on('changed', positionChanged)
  snapshots.on('changed', () => copier?.errand.soon())
  replica.on('settled', () => signatures.seek())

  const upkeep = { snapshots, signatures, repair, copier }
  return { ...parts, ...rounds, ...upkeep, target, retirement, controls, publisher, announcer, readiness }
}
