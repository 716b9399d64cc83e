import type { PrivateKey } from '@libp2p/interface'
import { peerIdFromPrivateKey } from '@libp2p/peer-id'
import { Files } from '../../../src/history/folder/files.js'
import { memoryVolume } from '../../../src/history/folder/volume.js'
import { keyFromSeed } from '../../../src/history/records/keys.js'
import type { Role, ServiceOptions } from '../../../src/node/api.js'
import type { Host } from '../../../src/node/host.js'
import { foundMesh } from '../../../src/node/members/founding.js'
import { MeshNode } from '../../../src/node/mesh-node.js'
import type { SimulatedBucket } from './bucket.js'
import { failure, type Image, SimulatedDisk } from './disk.js'
import { SimulatedEnv } from './env.js'
import type { Network, Port } from './network.js'
import type { Random } from './random.js'
import type { Timeline } from './timeline.js'
import { SimulatedTransport } from './transport.js'
import { simulatedWorkers } from './workers.js'

export interface MachinePlan extends Pick<Host, 'seeds'> {
  options: ServiceOptions
  /** Without one, its node keeps nothing, not even its key. */
  hasFolder: boolean
  /** As in a daemon, a model in memory may move to disk. */
  mayMoveToDisk?: boolean
  /** Whether its records name lists of pieces, as those of a very large model do. */
  lists?: boolean
  /** The most that its sinks take over a version. With any, the node acks nothing until `daemonAttached`. */
  sinkMs?: number
  hasArchive?: boolean
  listens: boolean
  bytesPerMs: number
  latencyMs: number
  /** The most that one operation on its disk takes. */
  diskMs: number
}

export interface Surroundings {
  timeline: Timeline
  network: Network
  bucket: SimulatedBucket | undefined
  machines: ReadonlyMap<string, Machine>
  count(machine: Machine, kind: string, bytes: number): void
}

/** One run of a node. */
export interface Process {
  node: MeshNode
  env: SimulatedEnv
  transport: SimulatedTransport
  state: 'starting' | 'running' | 'stopping'
}

/** A host with its clock, its disk and its place on the network, on which a real node can run and die. */
export class Machine {
  readonly name: string
  readonly plan: MachinePlan
  readonly port: Port
  readonly peer: string
  disk = new SimulatedDisk()
  process: Process | undefined
  /** How far its date is off, in milliseconds. */
  skew = 0
  /** The shares of reads, and of other operations, that fail. */
  errors = { read: 0, write: 0 }
  readonly #around: Surroundings
  readonly #random: Random
  readonly #key: PrivateKey

  /** A clone is given the key of its `original`. */
  constructor(around: Surroundings, random: Random, plan: MachinePlan, original?: Machine) {
    const index = around.machines.size
    const { bytesPerMs, latencyMs } = plan
    this.name = `n${index}`
    this.plan = plan
    this.port = { ip: `10.0.${index >> 8}.${index & 255}`, bytesPerMs, latencyMs, isPowered: true, busyUntil: 0 }
    this.#around = around
    this.#random = random
    this.#key = original ? original.#key : keyFromSeed(random.bytes(32))
    this.peer = peerIdFromPrivateKey(this.#key).toString()
  }

  /** Its node, while that takes calls. */
  get node(): MeshNode | undefined {
    return this.process?.state === 'running' ? this.process.node : undefined
  }

  /** As `weightsync init` does, with this machine's disk as the owner's folder. */
  async found(): Promise<Record<Role, string>> {
    const env = new SimulatedEnv(this.#around.timeline, this.#random.fork(), () => this.skew)
    this.disk.delay = () => env.wait(1)
    await env.wait(1)
    return (await foundMesh(new Files(this.disk), this.#key, env, 'never')).tickets
  }

  /** `watch` is given the node before it opens. This never settles if the process is killed meanwhile. */
  async start(join: string | undefined, watch: (node: MeshNode) => void): Promise<MeshNode> {
    const { timeline, network, machines, bucket, count } = this.#around
    const { peer, port, plan, disk } = this
    const env = new SimulatedEnv(timeline, this.#random.fork(), () => this.skew)
    const find = (ip: string): { port: Port; transport: SimulatedTransport | undefined } | undefined => {
      const other = machines.get(ip)
      return other && { port: other.port, transport: other.process?.transport }
    }
    const transport = new SimulatedTransport({
      peer,
      env,
      port,
      network,
      find,
      listens: plan.listens,
      count: (kind, bytes) => count(this, kind, bytes),
    })
    const node = new MeshNode({ ...plan.options, join })
    const process: Process = { node, env, transport, state: 'starting' }
    this.process = process
    port.isPowered = true
    disk.delay = async (operation) => {
      await env.wait(plan.diskMs * env.random() ** 3)
      if (env.random() < this.errors[operation === 'read' ? 'read' : 'write'])
        throw failure(env.random() < 0.5 ? 'EIO' : 'EMFILE', operation)
    }
    const close = async (): Promise<void> => {
      await transport.close()
      this.process = undefined
    }
    watch(node)
    const files = new Files(plan.hasFolder ? disk : memoryVolume())
    await node.open({
      env,
      workers: simulatedWorkers(env, plan.options.threads),
      // As in a daemon. No collector is needed for what a simulated run leaves.
      sharing: plan.options.threads === 3 ? { collect: () => {}, mayReuse: true } : undefined,
      awaitsDaemon: plan.sinkMs !== undefined,
      mayMoveToDisk: plan.mayMoveToDisk,
      listing: plan.lists ? { aboveModelBytes: 0, abovePieces: 0, piecesInList: 1 } : undefined,
      previewGrain: { covering: 1024, bytes: 1 },
      seeds: plan.seeds,
      transport,
      bucket: plan.hasArchive ? bucket?.openedBy(this.name, env) : undefined,
      folder: { files },
      privateKey: this.#key,
      ephemeral: !plan.hasFolder,
      close,
    })
    process.state = 'running'
    return node
  }

  async stop(): Promise<void> {
    if (this.process?.state !== 'running') return
    this.process.state = 'stopping'
    await this.process.node.stop()
  }

  /** As `kill -9`: what was written stays, but no more of it is synced than before. */
  kill(): void {
    if (!this.process) return
    this.process.env.isAlive = false
    void this.process.transport.close()
    this.disk.dropScratches()
    this.process = undefined
  }

  losePower(): void {
    this.port.isPowered = false
    this.kill()
    this.replaceDisk(this.disk.image(this.#random.oneOf(this.#random.next, () => 0)))
  }

  /** While nothing runs. */
  replaceDisk(image: Image): void {
    const { capacity } = this.disk
    this.disk = Object.assign(new SimulatedDisk(image), { capacity })
  }
}
