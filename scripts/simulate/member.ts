import { WeightSyncError } from '../../src/errors.js'
import type { NodeEvents, Version } from '../../src/node/api.js'
import type { MeshNode } from '../../src/node/mesh-node.js'
import type { Journal } from './journal.js'
import type { Image } from './machine/disk.js'
import type { Machine, Process } from './machine/machine.js'
import type { MemberPlan } from './plan.js'
import { Sink } from './sinks.js'
import { shortName, type Truth } from './truth.js'
import { viewOf } from './view.js'

const BUGS = ['internal', 'broken_invariant']
/** Files that are being rewritten lie on the disk twice for a moment. */
const REWRITING_BYTES = 192 * 1024

/** A machine, as the user of its node sees it: every call, event and restart is checked against the promises. */
export class Member {
  readonly machine: Machine
  readonly plan: MemberPlan
  /** The calls that have yet to end. */
  readonly calls = new Set<{ label: string }>()
  /** For each model, the last version that it has acked and must still have. */
  readonly acked = new Map<string, Version>()
  /** The ids of the versions at which a client has been stuck. */
  readonly clientsAt = new Set<string>()
  /** What ends the leases, reads and clients that the work has left open. */
  readonly open = new Set<() => void>()
  /** Files that have had a bit flipped. */
  readonly flipped = new Set<string>()
  /** For each model that is being held, the version's id once that is sure. */
  readonly heldAt = new Map<string, string | undefined>()
  /** The sinks of each of its runs. */
  readonly sinks: Sink[] = []
  sinkFault: 'fails' | 'hangs' | undefined
  /** How often its folder has been replaced by a backup. */
  restores = 0
  wasEverHeld = false
  /** The code of the last call that failed. */
  lastError: string | undefined
  ticket: string | undefined
  hasJoined = false
  /** Its disk has been unreadable or full, so it may rightly miss a piece. */
  hasHadErrors = false
  /** It has found its disk full, and so may have reclaimed what a joiner needs. */
  hasBeenFull = false
  /** It is never started again. */
  isGone = false
  /** It is not started yet. */
  isHeldBack = false
  backup: Image | undefined
  /** `sure` while a member other than itself has the owner's word on disk. */
  revoked: 'sure' | 'perhaps' | undefined
  /** The owner has changed its role, or has tried to. */
  hasOtherRole = false
  readonly #served = new Map<string, Version[]>()
  readonly #journal: Journal
  readonly #truth: Truth
  readonly #isCutOff: (author: string) => boolean

  constructor(
    machine: Machine,
    plan: MemberPlan,
    journal: Journal,
    truth: Truth,
    isCutOff: (author: string) => boolean,
  ) {
    this.machine = machine
    this.plan = plan
    this.#journal = journal
    this.#truth = truth
    this.#isCutOff = isCutOff
    journal.name(machine.peer, machine.name)
    if (plan.role === 'writer') truth.writers.add(machine.peer)
  }

  get name(): string {
    return this.machine.name
  }

  get peer(): string {
    return this.machine.peer
  }

  get node(): MeshNode | undefined {
    return this.machine.node
  }

  follows(model: string): boolean {
    return this.plan.options.models?.includes(model) ?? true
  }

  /** Gives nothing if it fails with a named error. It never settles if the process is killed. */
  async call<T>(label: string, work: () => Promise<T>): Promise<T | undefined> {
    const call = { label }
    this.calls.add(call)
    this.note(label)
    return this.attempt(label, work).finally(() => this.calls.delete(call))
  }

  /** As `call`, for background work. */
  async attempt<T>(label: string, work: () => Promise<T>): Promise<T | undefined> {
    try {
      return await work()
    } catch (error) {
      this.#failed(label, error)
      return undefined
    }
  }

  note(text: string): void {
    this.#journal.note(`${this.name}  ${text}`)
  }

  async start(): Promise<void> {
    if (this.machine.process || this.isGone || this.isHeldBack) return
    const acked = [...this.acked.values()]
    const node = await this.call('starts', () => this.machine.start(this.ticket, (opening) => this.#watch(opening)))
    if (!node) return
    this.hasJoined = true
    const { env } = this.machine.process as unknown as Process
    this.sinks.push(...(this.plan.sinks ?? []).map((name) => new Sink(this, node.model(name), this.#truth, env)))
    if (this.plan.sinks) node.daemonAttached()
    for (const version of acked) {
      const log = await node
        .model(version.model)
        .log({ limit: 1 })
        .catch(() => undefined)
      const [head] = log ?? []
      const isKept = head && (head.seq > version.seq || (head.seq === version.seq && head.id <= version.id))
      this.#journal.check(
        !log || isKept || this.#truth.mayBeDeleted.has(version.model) || this.#isCutOff(version.author),
        'durable',
        `${this.name} acked ${shortName(version)}, and has restarted at ${head?.seq ?? 0}`,
      )
    }
  }

  async stop(): Promise<void> {
    const { process } = this.machine
    if (process?.state !== 'running') return
    this.isGone ||= !this.plan.hasFolder
    await this.call('stops', async () => {
      process.state = 'stopping'
      if (this.plan.sinks) {
        // As a daemon does.
        process.node.daemonStopping()
        for (const sink of this.sinks.slice(-this.plan.sinks.length)) sink.close()
        await process.env.wait(200 * process.env.random())
      }
      await process.node.stop()
    })
    this.closeAll()
    // What was on its way out has failed by then.
    await process.env.wait(500)
    this.#journal.check(
      process.env.timers === 0,
      'bounded',
      `${this.name} has stopped, and has left ${process.env.timers} timers`,
    )
  }

  crash(how: 'kill' | 'losePower'): void {
    this.note(how === 'kill' ? 'is killed' : 'loses its power')
    this.machine[how]()
    this.calls.clear()
    this.open.clear()
    this.isGone ||= !this.plan.hasFolder
  }

  closeAll(): void {
    for (const close of [...this.open]) close()
  }

  /** Notes a version as one that this node has told somebody it has. */
  acks(version: Version): void {
    if (this.plan.hasFolder && !this.plan.options.channel) this.acked.set(version.model, version)
  }

  /** In order, each version that its sinks have held, or if it has none, that was live. */
  servedOf(model: string): Version[] {
    const served = this.#served.get(model) ?? []
    this.#served.set(model, served)
    return served
  }

  checkBudgets(): void {
    const { maxDisk = Infinity } = this.plan.options
    const { memory } = this.node?.status() ?? {}
    const { used } = this.machine.disk
    this.#journal.check(
      !memory || memory.used <= memory.budget,
      'bounded',
      `${this.name} uses ${memory?.used} bytes of memory, over its budget`,
    )
    this.#journal.check(
      used <= maxDisk + REWRITING_BYTES,
      'bounded',
      `${this.name} has ${used} bytes on disk, over its budget of ${maxDisk}`,
    )
  }

  #failed(label: string, error: unknown): void {
    const { code, message, cause } = error as WeightSyncError
    const isNamed = error instanceof WeightSyncError && !BUGS.includes(code)
    this.lastError = code
    this.note(`${label}: ${code}: ${message}`)
    this.#journal.check(
      isNamed,
      'no silent drop',
      `${this.name} fails with no named error: ${((cause ?? error) as Error).stack?.split('\n', 4).join(' ')}`,
    )
  }

  #watch(node: MeshNode): void {
    node.addEventListener('problem', ({ detail: { code, message } }: NodeEvents['problem']) => {
      this.note(`reports ${code}: ${message}`)
      this.hasBeenFull ||= code === 'disk_full'
      const isDiskSound = !this.hasHadErrors && this.flipped.size === 0
      const isOfArchive = message.startsWith("The archive's")
      this.#journal.check(
        code !== 'damaged' || (isOfArchive ? this.#truth.isArchiveHarmed : !isDiskSound),
        'durable',
        `${this.name} has lost what it stored: ${message}`,
      )
      this.#journal.check(
        !BUGS.includes(code),
        code === 'internal' ? 'no silent drop' : 'exact',
        `${this.name} has met a bug: ${message}`,
      )
      this.#journal.check(
        code !== 'checksum_mismatch',
        'exact',
        `${this.name} was given a version that is not what its author signed`,
      )
    })
    node.addEventListener('version', ({ detail: { version, forked } }: NodeEvents['version']) => {
      this.note(`applies ${shortName(version)} of ${version.author}${forked ? ', from another branch' : ''}`)
      const mayServe =
        (!this.plan.options.channel || this.#truth.promoted.has(version.id)) &&
        ((this.heldAt.get(version.model) ?? version.id) === version.id || this.#truth.mayBeDeleted.has(version.model))
      this.#journal.check(mayServe, 'exact', `${this.name} serves ${shortName(version)}, which is not its target`)
      this.acks(version)
      if (!this.plan.sinks) this.servedOf(version.model).push(version)
      node
        .model(version.model)
        .readSource(async (live) => this.#truth.check(this, await viewOf(live)))
        .catch(() => {})
    })
  }
}
