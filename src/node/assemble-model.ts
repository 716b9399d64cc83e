// Wires the classes that serve one model. assemble.ts calls it, and gives it what all models share.

import type { Authority } from '../history/records/authority.js'
import type { PieceRef } from '../history/records/model-records.js'
import type { Signer } from '../history/records/record.js'
import type { Store } from '../history/store/store.js'
import type { JobQueue } from '../job-queue.js'
import type { Allocate } from '../weights/memory/arrays.js'
import type { MemoryLedger, MemoryPool } from '../weights/memory/ledger.js'
import type { Workers } from '../weights/patch/jobs.js'
import type { ServiceOptions } from './api.js'
import { Controls } from './channels/controls.js'
import { Retirement } from './channels/retirement.js'
import { Steering } from './channels/steering.js'
import type { Announcements } from './follow/announcements.js'
import { Applier } from './follow/applier.js'
import type { Bases } from './follow/bases.js'
import { Drafts } from './follow/drafts.js'
import { Follower } from './follow/follower.js'
import { PastFetch } from './follow/past-fetch.js'
import type { RecordClient } from './follow/record-client.js'
import { type Seed, Seeder } from './follow/seeder.js'
import type { Channels } from './members/channels.js'
import type { Deletions } from './members/deletions.js'
import type { Identity } from './members/identity.js'
import type { NoticeFiles } from './members/notice-files.js'
import type { Noticeboard } from './members/noticeboard.js'
import type { RuleMaker } from './members/rule-maker.js'
import type { Links } from './mesh/links.js'
import type { Neighbours } from './mesh/neighbours.js'
import type { Presence } from './mesh/presence.js'
import type { Requests } from './mesh/requests.js'
import { type EmitModel, type EmitNode, forwardEvents } from './model/events.js'
import { Readiness } from './model/readiness.js'
import type { ModelServices } from './model/services.js'
import { Acks } from './publish/acks.js'
import { Announcer } from './publish/announcer.js'
import { type DraftGrain, DraftSender } from './publish/draft-sender.js'
import { Publisher } from './publish/publisher.js'
import { VersionMaker } from './publish/version-maker.js'
import { AttachedClients } from './replica/attached-clients.js'
import type { Holder } from './replica/holder.js'
import { Leases } from './replica/leases.js'
import { PlacingHolder } from './replica/placing-holder.js'
import { positionOf } from './replica/position.js'
import { Readers } from './replica/readers.js'
import { Replica } from './replica/replica.js'
import type { Room } from './replica/room.js'
import { Serving } from './replica/serving.js'
import { StoredVersions } from './replica/stored-versions.js'
import type { WorkingFiles } from './replica/working-files.js'
import type { Policies } from './rounds/policies.js'
import { assembleRounds } from './rounds/rounds.js'
import type { Env } from './runtime/env.js'
import type { Problems } from './runtime/problems.js'
import { type Spawner, TaskGroup } from './runtime/tasks.js'
import type { Changes } from './runtime/waiting.js'
import type { Suppliers } from './transfer/suppliers.js'
import type { Transfers } from './transfer/transfers.js'
import { Repair } from './upkeep/repair.js'
import { Signatures } from './upkeep/signatures.js'
import { Snapshots } from './upkeep/snapshots.js'

interface Shared {
  options: Pick<ServiceOptions, 'lockTimeout'>
  env: Env
  workers: Workers
  draftGrain: DraftGrain
  declinesDrafts: boolean
  tasks: Spawner
  problems: Problems
  changes: Changes
  memory: MemoryLedger
  allocate: Allocate
  pools: Record<'inTransit' | 'records', MemoryPool>
  store: Store
  room: Room
  working: WorkingFiles
  mayMoveToDisk: boolean
  minClients: number
  awaitsDaemon(): boolean
  isInService(): boolean
  channels: Channels
  deletions: Deletions
  ruleMaker: RuleMaker
  rules: Pick<NoticeFiles, 'flush'>
  snapshotQueue: JobQueue
  signer: Signer
  authority: Authority
  identity: Identity
  noticeboard: Noticeboard
  links: Links
  neighbours: Neighbours
  presence: Presence
  requests: Requests
  suppliers: Suppliers
  transfers: Transfers
  records: RecordClient
  announcements: Announcements
  policies: Policies
  bases: Bases
  seeds: ReadonlyMap<string, Seed> | undefined
  emitNode: EmitNode
}

export function assembleModel(name: string, shared: Shared, emitModel: EmitModel): ModelServices {
  const {
    options,
    env,
    workers,
    problems,
    changes,
    memory,
    pools,
    store,
    room,
    snapshotQueue: queue,
    emitNode,
  } = shared
  const { signer, authority, identity, noticeboard, links, neighbours, presence, requests } = shared
  const { allocate, working, mayMoveToDisk, channels, deletions, ruleMaker, rules } = shared
  const { channel } = identity
  const { suppliers, transfers, records, announcements, bases } = shared
  const { inTransit, records: pool } = pools
  const { pieces } = store
  const { peer } = signer
  const clock = env
  const tasks = new TaskGroup(clock, shared.tasks)
  const stopped = tasks.signal
  const history = store.history(name)

  const coding = { clock, workers, signal: stopped }
  const holder: Holder = new PlacingHolder({
    ...{ coding, memory, allocate, working, mayMoveToDisk },
    wantsStep: () => clients.hasAny,
    onDamage: () => replica.mendSoon(),
  })
  const readers = new Readers(clock, stopped, options.lockTimeout)
  const fetchMissing = (lost: PieceRef[], signal?: AbortSignal) => transfers.fetchMissing(name, lost, signal)
  const stored = new StoredVersions({ history, pieces, inTransit, fetchMissing })
  const isFollowed = identity.follows(name)
  const serving = new Serving({ coding, problems, channel, isFollowed, history, stored, holder, readers })
  const replica = new Replica({ clock, tasks, problems, signer, store, history, serving })
  const { minClients: least, awaitsDaemon } = shared
  const clients = new AttachedClients({ model: name, problems, serving, holder, least, awaitsDaemon })
  const leases = new Leases(stored, coding)

  const applier = new Applier({ clock, workers, stopped, identity, inTransit, replica, serving, holder })
  const drafting = { clock, workers, stopped, tasks, pieces, room, transfers, noticeboard, replica, holder }
  const drafts = new Drafts({ ...drafting, declines: shared.declinesDrafts })
  const catchingUp = { drafts, authority, pieces, room, pool, suppliers, records, transfers, replica, holder, applier }
  const seed = shared.seeds?.get(name)
  const cuttingShort = { workers, stopped, problems, bases, seeder: seed && new Seeder(seed, replica, stopped) }
  const follower = new Follower({
    clock,
    tasks,
    changes,
    announcements,
    deletions,
    serving,
    ...catchingUp,
    ...cuttingShort,
  })
  const past = new PastFetch({
    pacing: coding,
    authority,
    pieces,
    room,
    inTransit,
    suppliers,
    records,
    transfers,
    history,
  })
  const steering = new Steering({ tasks, channel, channels, deletions, rules, replica, serving, follower, past })
  const retirement = new Retirement({ tasks, problems, deletions, rules, store, replica, serving, steering })

  const sender = new DraftSender({ env, tasks, pieces, noticeboard, links, requests, grain: shared.draftGrain })
  const maker = new VersionMaker({
    drafts: sender,
    serving,
    deletions,
    clock,
    workers,
    tasks,
    identity,
    pieces,
    room,
    replica,
    stored,
    holder,
    readers,
  })
  const serves = (wanted: string | undefined): boolean => wanted === channel && !serving.isHeld
  const acks = new Acks({ clock, changes, peer, noticeboard, channels, deletions, history, clients, steering, serves })
  const publisher = new Publisher({
    clock,
    changes,
    identity,
    neighbours,
    problems,
    replica,
    stored,
    follower,
    bases,
    maker,
    acks,
  })
  const controls = new Controls({
    clock,
    identity,
    channels,
    deletions,
    ruleMaker,
    replica,
    publisher,
    acks,
    retirement,
  })
  const position = (): ReturnType<typeof positionOf> => positionOf({ replica, serving, clients, steering }, authority)
  const announcer = new Announcer({
    env,
    tasks,
    peer,
    pieces,
    noticeboard,
    links,
    requests,
    presence,
    replica,
    position,
  })

  const snapshots = new Snapshots({
    clock,
    workers,
    tasks,
    problems,
    identity,
    store,
    inTransit,
    queue,
    replica,
    serving,
    holder,
    stored,
  })
  const signatures = new Signatures({ tasks, authority, suppliers, records, identity, replica, history, snapshots })
  const repair = new Repair({
    tasks,
    problems,
    store,
    suppliers,
    records,
    transfers,
    queue,
    replica,
    serving,
    snapshots,
  })

  const rounds = assembleRounds({ ...shared, clock, tasks, peer, pieces, pool, history, replica, maker })

  const readiness = new Readiness({
    clock,
    links,
    neighbours,
    channel,
    channels,
    replica,
    serving,
    steering,
    follower,
    clients,
    leases,
    isInService: shared.isInService(),
  })
  forwardEvents({ peer, replica, serving, retirement, follower, emitModel, emitNode })
  const positionChanged = (): void => {
    announcer.soon()
    changes.notify()
  }
  replica.on('changed', () => serving.emit('changed'))
  serving.on('changed', positionChanged)
  clients.on('changed', positionChanged)
  snapshots.on('changed', positionChanged)
  snapshots.on('changed', () => retirement.soon())
  signatures.on('changed', positionChanged)
  replica.on('settled', () => signatures.seek())

  return {
    ...{ tasks, replica, readers, leases, clients, follower, drafts, publisher, announcer, readiness },
    ...{ serving, steering, retirement, controls },
    ...{ snapshots, signatures, repair, ...rounds },
  }
}
