// The one place that wires a node. A call that goes up the folders is a function given here, at construction.

import type { Membership } from '../history/folder/data-folder.js'
import { Authority } from '../history/records/authority.js'
import { MAX_MODELS, type Position } from '../history/records/member-records.js'
import { Signer } from '../history/records/record.js'
import { Store } from '../history/store/store.js'
import { JobQueue } from '../job-queue.js'
import { type Allocate, SharedArrays } from '../weights/memory/arrays.js'
import { MemoryLedger, MemoryPool } from '../weights/memory/ledger.js'
import { allocate as allocateArray } from '../weights/tensors/tensors.js'
import type { ServiceOptions } from './api.js'
import { assembleModel } from './assemble-model.js'
import { Announcements } from './follow/announcements.js'
import { Bases } from './follow/bases.js'
import { RecordClient } from './follow/record-client.js'
import type { Host } from './host.js'
import { Channels } from './members/channels.js'
import { Cutoffs } from './members/cutoffs.js'
import { Deletions } from './members/deletions.js'
import { Identity } from './members/identity.js'
import { NoticeFiles } from './members/notice-files.js'
import { Noticeboard } from './members/noticeboard.js'
import { Owner } from './members/owner.js'
import { RuleMaker } from './members/rule-maker.js'
import { Answers, type Handlers } from './mesh/answers.js'
import { Gate } from './mesh/gate.js'
import { Greeter } from './mesh/greeter.js'
import { Links } from './mesh/links.js'
import { Neighbours } from './mesh/neighbours.js'
import { NoticeSync } from './mesh/notice-sync.js'
import { Presence } from './mesh/presence.js'
import { Requests } from './mesh/requests.js'
import type { TransportListener } from './mesh/transport.js'
import type { EmitNode } from './model/events.js'
import { ModelHandles } from './model/handles.js'
import { Models } from './model/models.js'
import { News } from './model/news.js'
import { OptionCheck } from './model/options.js'
import { takePush } from './model/pushes.js'
import { DRAFT_GRAIN } from './publish/draft-sender.js'
import { positionOf } from './replica/position.js'
import { WorkingFiles } from './replica/working-files.js'
import { Policies } from './rounds/policies.js'
import { defaultMemory } from './runtime/env.js'
import { Problems } from './runtime/problems.js'
import { Tasks } from './runtime/tasks.js'
import { Changes, sharedController } from './runtime/waiting.js'
import { PieceServer } from './transfer/piece-server.js'
import { RecordServer } from './transfer/record-server.js'
import { ServedPieces } from './transfer/served-pieces.js'
import { Suppliers } from './transfer/suppliers.js'
import { Transfers } from './transfer/transfers.js'
import { Audit } from './upkeep/audit.js'
import { StoreRoom } from './upkeep/store-room.js'

const MIB = 2 ** 20

/** What the node's public face and its life cycle use. */
export interface Assembled {
  tasks: Tasks
  problems: Problems
  memory: MemoryLedger
  uploads: MemoryPool
  store: Store
  working: WorkingFiles
  snapshotQueue: JobQueue
  authority: Authority
  identity: Identity
  noticeboard: Noticeboard
  channels: Channels
  deletions: Deletions
  noticeFiles: NoticeFiles
  owner: Owner
  links: Links
  presence: Presence
  neighbours: Neighbours
  listener: TransportListener
  models: Models
  policies: Policies
  handles: ModelHandles
  optionCheck: OptionCheck
  daemonAttached(): void
  daemonStopping(): void
}

/** Opens the store. Nothing is loaded or heard yet, but timers run until `tasks.stop()`. */
export async function assemble(
  host: Host,
  options: ServiceOptions,
  membership: Membership,
  emit: EmitNode,
): Promise<Assembled> {
  const {
    env,
    workers,
    draftGrain = DRAFT_GRAIN,
    transport,
    ephemeral,
    folder: { files },
  } = host
  const { peer, mesh, credential, contacts } = membership
  const { maxUploads, maxUploadRate, maxFrameBytes } = options
  const clock = env
  const isInMemory = !files.volume.durable

  const authority = new Authority(mesh)
  const served = new ServedPieces(clock)
  const budget = options.maxMemory ?? defaultMemory(env)
  const memory: MemoryLedger = new MemoryLedger(budget, () => (isInMemory ? store.used : 0))
  const store: Store = await Store.open(files, {
    maxBytes: options.maxDisk,
    listing: host.listing,
    memory: isInMemory ? memory : undefined,
    demand: {
      wasServedLately: (hash) => served.recipientOf(hash) !== undefined,
      isVouched: (snapshot) => authority.vouchesFor(snapshot),
    },
  })
  const { pieces, histories } = store
  const allocate: Allocate = host.sharing
    ? new SharedArrays({ clock, memory, ...host.sharing }).allocate
    : (spec) => allocateArray(spec, options.sharedMemory)
  // Each has its own spare part, so that no kind of use can starve another. docs/history.md lists them.
  const pools = {
    inTransit: new MemoryPool(memory, 48 * MIB),
    records: new MemoryPool(memory, 24 * MIB),
    notices: new MemoryPool(memory, 16 * MIB),
    uploads: new MemoryPool(memory, 32 * MIB),
  }
  const { inTransit } = pools

  const stopping = sharedController()
  const stopped = stopping.signal
  const problems = new Problems(clock, stopped, (problem) => emit('problem', problem))
  const tasks = new Tasks(clock, stopping, problems)
  const changes = new Changes()

  const signer = new Signer(host.privateKey, mesh)
  const identity = new Identity(
    { peer, credential, models: options.models ?? null, name: options.name, channel: options.channel },
    authority,
  )
  const links = new Links(clock)
  const noticeboard = new Noticeboard({ clock, peer, authority, links, pool: pools.notices })
  const deletions = new Deletions(noticeboard)
  const channels = new Channels(noticeboard, deletions)
  const rules = new NoticeFiles({ tasks, problems, peer, authority, noticeboard, store })

  const positions = (): Position[] =>
    models
      .followed()
      .map((services) => positionOf(services, authority))
      .filter(({ head, problem }) => head || problem)
      .slice(0, MAX_MODELS)
  const requests = new Requests({ stopped, links, noticeboard, inTransit })
  const presence = new Presence({
    env,
    tasks,
    problems,
    identity,
    signer,
    noticeboard,
    links,
    transport,
    ephemeral,
    positions,
  })
  const greeter = new Greeter({ clock, tasks, problems, authority, noticeboard, links, presence, transport })
  const sync = new NoticeSync({ clock, tasks, problems, changes, noticeboard, links, requests, transport })
  const dialling = { peer, authority, noticeboard, links, requests, greeter, sync, transport, contacts }
  const neighbours = new Neighbours({ env, tasks, problems, changes, ...dialling })

  const suppliers = new Suppliers({ problems, noticeboard, links, requests })
  const transfers = new Transfers({
    env,
    stopped,
    noticeboard,
    links,
    requests,
    pieces,
    inTransit,
    suppliers,
    neighbours,
    store,
  })
  const pieceServer = new PieceServer({
    clock,
    stopped,
    pieces,
    served,
    inTransit,
    transfers,
    transport,
    maxUploads,
    maxUploadRate,
  })
  const recordServer = new RecordServer({ authority, histories, served })
  const records = new RecordClient({ clock, stopped, authority, requests, suppliers })
  const announcements = new Announcements()
  const bases: Bases = new Bases({
    ...{ clock, changes, neighbours, histories },
    use: (name, work) => models.use(name, work),
    isFetching: (name) => identity.follows(name) && models.find(name)?.follower.isMovingOn === true,
  })

  const cutoffs = new Cutoffs({ identity, noticeboard, histories, witnesses: records.witnesses })
  const addresses = (): string[] => presence.addresses()
  const owner = new Owner({
    env,
    tasks,
    signer,
    authority,
    noticeboard,
    rules,
    cutoffs,
    addresses,
    hearAll: () => sync.compareAll(),
  })
  const ruleMaker = new RuleMaker({ identity, signer, noticeboard, rules, nextCounter: () => presence.nextCounter() })
  const policies = new Policies({ mesh, identity, noticeboard, ruleMaker })

  let awaitsDaemon = host.awaitsDaemon ?? false
  const daemonAttached = (): void => {
    awaitsDaemon = false
    for (const { clients } of models.followed()) clients.emit('changed')
  }
  const daemonStopping = (): void => {
    for (const { clients } of models.followed()) clients.freeze()
    awaitsDaemon = true
  }

  const snapshotQueue = new JobQueue()
  const room = new StoreRoom({
    stopped,
    store,
    queue: snapshotQueue,
    snapshots: () => models.followed().map(({ snapshots }) => snapshots),
  })
  const working = new WorkingFiles(files.volume, room)
  const shared = {
    ...{ working, channels, deletions, ruleMaker, rules },
    isInService: (): boolean => models.followed().some(({ serving }) => serving.live),
    awaitsDaemon: () => awaitsDaemon,
    minClients: host.minClients ?? 0,
    mayMoveToDisk: host.mayMoveToDisk ?? false,
    ...{
      options,
      env,
      workers,
      draftGrain,
      declinesDrafts: host.declinesDrafts ?? false,
      tasks,
      problems,
      changes,
      memory,
      allocate,
      pools,
      store,
      room,
      snapshotQueue,
      emitNode: emit,
    },
    ...{ signer, authority, identity, noticeboard, links, neighbours, presence, requests },
    ...{ suppliers, transfers, records, announcements, policies, bases, seeds: host.seeds },
  }
  const models: Models = new Models({
    ...{ problems, identity, noticeboard, deletions, store },
    assemble: (name) => assembleModel(name, shared, (type, detail) => handles.emit(name, type, detail)),
  })
  const optionCheck = new OptionCheck(problems)
  const handles = new ModelHandles({
    clock,
    tasks,
    changes,
    identity,
    policies,
    channels,
    models,
    histories,
    optionCheck,
    isShared: options.sharedMemory ?? false,
  })
  const news = new News({
    tasks,
    problems,
    changes,
    peer,
    noticeboard,
    links,
    store,
    announcements,
    models,
  })
  new Audit(clock, tasks, () => models.followed())

  // The protocol's messages, as docs/protocol.md lists them.
  const handlers: Handlers = {
    hello: (body, { connection }) => greeter.answerHello(body, connection),
    bye: (body, { connection }) => neighbours.answerBye(body, connection.peer),
    sync: (body) => sync.answerSync(body),
    notices: (body) => sync.answerNotices(body),
    head: (body, { connection, tail }) => news.answerHead(body, connection.peer, tail),
    versions: (body) => recordServer.answerVersions(body),
    snapshots: (body, { connection }) => recordServer.answerSnapshots(body, connection.peer),
    holds: (body) => pieceServer.answerHolds(body),
    piece: (body, { connection }) => pieceServer.answerPiece(body, connection.peer),
    offer: async ({ contribution, attempt }) => ({
      receipt: await models.require(contribution.model).intake.offer(contribution, attempt),
    }),
    receipt: ({ receipt }) => models.require(receipt.model).offers.take(receipt),
    draft: (body, { connection }) => models.find(body.model)?.drafts.answer(body, connection.peer) ?? { wanted: false },
    round: ({ model }) => models.use(model, async ({ merger }) => merger.answerRound()),
  }
  const gate = new Gate({
    ...{ clock, stopped, problems, identity, authority, noticeboard, links, greeter, memory, inTransit, maxFrameBytes },
    answers: new Answers({ peer, handlers, requests, relayPiece: (fetch) => pieceServer.relayPiece(fetch) }),
    push: (payload, from) => tasks.call(undefined, (signal) => takePush(models, payload, from, { clock, signal })),
    onPushAck: (ack) => emit('ack', ack),
  })
  const listener: TransportListener = {
    accept: (connection) => gate.accept(connection),
    mayGossip: (other) => gate.mayGossip(other),
    heard: (bytes, via) => sync.hear(bytes, via),
    closed: (connection) => links.connectionClosed(connection),
    discovered: (other) => neighbours.rediscovered(other),
    addressesChanged: () => presence.changed(),
  }

  const emitMember = (other: string, connected: boolean): void => {
    if (!stopped.aborted) emit('member', { peer: other, role: noticeboard.roleOf(other) ?? 'reader', connected })
  }
  links.on('greeted', (link, isNew) => isNew && emitMember(link.peer, true))
  links.on('unlinked', (link) => emitMember(link.peer, false))

  return {
    ...{ tasks, problems, memory, uploads: pools.uploads, store, snapshotQueue, authority, identity, noticeboard },
    ...{ models, handles, policies, optionCheck, daemonAttached, daemonStopping },
    ...{ channels, deletions, noticeFiles: rules, working, owner, links, presence, neighbours, listener },
  }
}
