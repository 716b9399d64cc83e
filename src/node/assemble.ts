// Wires a node's parts, each of which has wired its own insides. A call that goes up the folders is a function
// given here, at construction.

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
import { Archive } from './archive/archive.js'
import { DecisionCopier } from './archive/decision-copier.js'
import { assembleModel } from './assemble-model.js'
import { Announcements } from './follow/announcements.js'
import { Bases } from './follow/bases.js'
import { RecordClient } from './follow/record-client.js'
import type { Host } from './host.js'
import { Dismisser } from './members/dismissing.js'
import { Identity } from './members/identity.js'
import { assembleMembers } from './members/members.js'
import { Owner } from './members/owner.js'
import { RuleMaker } from './members/rule-maker.js'
import { Answers, type Handlers } from './mesh/answers.js'
import { Gate } from './mesh/gate.js'
import { Links } from './mesh/links.js'
import { assembleMesh, type Mesh } from './mesh/mesh.js'
import type { TransportListener } from './mesh/transport.js'
import type { EmitNode } from './model/events.js'
import { ModelHandles } from './model/handles.js'
import { Models } from './model/models.js'
import { News } from './model/news.js'
import { OptionCheck } from './model/options.js'
import { takePush } from './model/pushes.js'
import { PREVIEW_GRAIN } from './publish/preview-sender.js'
import { positionOf } from './replica/position.js'
import { WorkingFiles } from './replica/working-files.js'
import { Policies } from './rounds/policies.js'
import { defaultMemory } from './runtime/env.js'
import { startRuntime } from './runtime/runtime.js'
import { PieceServer } from './transfer/piece-server.js'
import { RecordServer } from './transfer/record-server.js'
import { ServedPieces } from './transfer/served-pieces.js'
import { Suppliers } from './transfer/suppliers.js'
import { Transfers } from './transfer/transfers.js'
import { Audit } from './upkeep/audit.js'
import type { Snapshots } from './upkeep/snapshots.js'
import { StoreRoom } from './upkeep/store-room.js'

const MIB = 2 ** 20

/** What the node's public face and its life cycle use. */
export interface Assembled extends Mesh {
  memory: MemoryLedger
  uploads: MemoryPool
  working: WorkingFiles
  snapshotQueue: JobQueue
  owner: Owner
  dismisser: Dismisser
  listener: TransportListener
  models: Models
  handles: ModelHandles
  optionCheck: OptionCheck
  archive: Archive | undefined
  decisionCopier: DecisionCopier | undefined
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
  const { env, workers, transport, seeds } = host
  const { files } = host.folder
  const { peer, credential, contacts } = membership
  const { maxUploads, maxUploadRate, maxFrameBytes, name, channel, via = [] } = options
  const clock = env
  const isInMemory = !files.volume.durable

  const authority = new Authority(membership.mesh)
  const served = new ServedPieces(clock)
  const budget = options.maxMemory ?? defaultMemory(env)
  const memory: MemoryLedger = new MemoryLedger(budget, () => (isInMemory ? store.used : 0))
  const store: Store = await Store.open(files, {
    maxBytes: options.maxDisk,
    listing: host.listing,
    workers,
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

  const runtime = startRuntime(env, (problem) => emit('problem', problem))
  const { tasks, stopped, problems } = runtime
  const signer = new Signer(host.privateKey, authority.mesh)
  const identity = new Identity({ peer, credential, models: options.models ?? null, name, channel }, authority)
  const links = new Links(clock)
  const members = assembleMembers({ ...runtime, peer, signer, authority, identity, store }, links, pools.notices)
  const positions = (model: string | null): Position[] =>
    models
      .followed()
      .filter(({ replica }) => (model ?? replica.model) === replica.model)
      .map((services) => positionOf(services, authority))
      .filter(({ head, problem }) => head || problem)
      .slice(0, MAX_MODELS)
  const stay = options.ephemeral ? ({ ephemeral: true, brief: true } as const) : { ephemeral: host.ephemeral }
  const mesh = assembleMesh({ ...members, links, transport, inTransit, contacts, via, stay, positions })
  const { noticeboard, presence, greeter, sync, neighbours, rollCall } = mesh

  const archive = host.bucket && new Archive(mesh, host.bucket)
  const decisionCopier = archive && new DecisionCopier({ ...members, archive })
  const suppliers = new Suppliers({ ...mesh, archive })
  const transfers = new Transfers({ ...mesh, workers, pieces, suppliers })
  const pieceServer = new PieceServer({ ...mesh, workers, pieces, served, transfers, maxUploads, maxUploadRate })
  const recordServer = new RecordServer({ authority, histories, served })
  const records = new RecordClient({ ...mesh, suppliers, archive })
  const announcements = new Announcements()
  const bases: Bases = new Bases({
    ...mesh,
    histories,
    use: (name, work) => models.use(name, work),
    isFetching: (name) => identity.follows(name) && models.find(name)?.follower.isMovingOn === true,
  })

  const addresses = (): string[] => presence.addresses()
  const hearAll = (): Promise<unknown> => sync.compareAll().then(() => rollCall.survey())
  const owner = new Owner({ ...members, witnesses: records.witnesses, addresses, hearAll })
  const nextCounter = (): number => presence.nextCounter()
  const dismisser = new Dismisser({ ...members, nextCounter, hearAll })
  const ruleMaker = new RuleMaker({ ...members, nextCounter })
  const policies = new Policies({ ...members, ruleMaker })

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
  const snapshots = (): Snapshots[] => models.followed().map(({ snapshots }) => snapshots)
  const room = new StoreRoom({ stopped, store, queue: snapshotQueue, snapshots })
  const working = new WorkingFiles(files.volume, room)
  const shared = {
    ...{ ...mesh, channel, workers, pieces, memory, allocate, room, working, snapshotQueue, emitNode: emit },
    ...{ pool: pools.records, lockTimeout: options.lockTimeout },
    ...{ suppliers, transfers, records, announcements, ruleMaker, policies, bases, seeds, archive, decisionCopier },
    isInService: (): boolean => models.followed().some(({ serving }) => serving.live),
    awaitsDaemon: () => awaitsDaemon,
    minClients: host.minClients ?? 0,
    mayMoveToDisk: host.mayMoveToDisk ?? false,
    previewGrain: host.previewGrain ?? PREVIEW_GRAIN,
  }
  const models: Models = new Models({
    ...members,
    suppliers,
    assemble: (name) => assembleModel(name, shared, (type, detail) => handles.emit(name, type, detail)),
  })
  const optionCheck = new OptionCheck(problems)
  const isShared = options.sharedMemory ?? false
  const handles = new ModelHandles({ ...members, policies, models, histories, optionCheck, isShared })
  const news = new News({ ...mesh, announcements, models, archive })
  new Audit(clock, tasks, () => models.followed())

  // The protocol's messages, as docs/protocol.md lists them.
  const handlers: Handlers = {
    hello: (body, { connection }) => greeter.answerHello(body, connection),
    bye: (body, { connection }) => neighbours.answerBye(body, connection.peer),
    sync: (body) => sync.answerSync(body),
    news: (body, { connection }) => sync.answerNews(body, connection.peer),
    ask: (body, { connection }) => rollCall.answerAsk(body, connection.peer),
    answers: (body, { connection, tail }) => rollCall.takeAnswers(body, tail, connection.peer),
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
    preview: (body, { connection }) =>
      models.reported(body.model)?.previews.answer(body, connection.peer) ?? { wanted: false },
    round: ({ model }) => models.use(model, async ({ merger }) => merger.answerRound()),
  }
  const gate = new Gate({
    ...{ ...mesh, memory, maxFrameBytes },
    answers: new Answers({ ...mesh, handlers, relayPiece: (fetch) => pieceServer.relayPiece(fetch) }),
    push: (payload, from) => tasks.call(undefined, (signal) => takePush(models, payload, from, { clock, signal })),
    onPushAck: (ack) => emit('ack', ack),
  })
  const listener: TransportListener = {
    accept: (connection) => gate.accept(connection),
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
    ...{ ...mesh, memory, uploads: pools.uploads, working, snapshotQueue, owner, dismisser, listener },
    ...{ models, handles, optionCheck, archive, decisionCopier, daemonAttached, daemonStopping },
  }
}
