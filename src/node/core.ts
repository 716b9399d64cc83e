import { setMaxListeners } from 'node:events'
import { totalmem } from 'node:os'
import { type ErrorCode, printable, toWeightSyncError, WeightSyncError } from '../errors.js'
import { type Authority, atLeast } from '../history/records/authority.js'
import type { Credential, Role } from '../history/records/member-records.js'
import type { Signer } from '../history/records/record.js'
import type { Store } from '../history/store/store.js'
import { MemoryLedger } from '../weights/memory.js'
import type { NodeEvents, Problem, ServiceOptions } from './api.js'
import { Changes, withSignals } from './runtime/waiting.js'

const REMEMBERED_PROBLEMS = 50

export type Emit = <K extends keyof NodeEvents>(type: K, detail: NodeEvents[K]['detail']) => void

export function memoryBudget({ maxMemory }: ServiceOptions): number {
  return maxMemory ?? Math.floor(Math.min(totalmem(), process.constrainedMemory() || Infinity) * 0.75)
}

/** What every part of a running node shares. */
export class Core {
  readonly options: ServiceOptions
  readonly signer: Signer
  readonly authority: Authority
  readonly credential: Credential | null
  readonly store: Store
  readonly memory: MemoryLedger
  readonly emit: Emit
  readonly ownsLibp2p: boolean
  readonly changes = new Changes()
  readonly problems: Problem[] = []
  readonly traffic = { sent: 0, received: 0 }
  readonly #stopping = new AbortController()
  readonly #tasks = new Set<Promise<unknown>>()

  constructor(parts: Pick<Core, 'options' | 'signer' | 'authority' | 'credential' | 'store' | 'emit' | 'ownsLibp2p'>) {
    this.options = parts.options
    this.signer = parts.signer
    this.authority = parts.authority
    this.credential = parts.credential
    this.store = parts.store
    this.emit = parts.emit
    this.ownsLibp2p = parts.ownsLibp2p
    const { store } = parts
    this.memory = new MemoryLedger(memoryBudget(parts.options), () => (store.files.volume.durable ? 0 : store.used))
    setMaxListeners(0, this.signal)
  }

  get peer(): string {
    return this.signer.peer
  }

  get role(): Role {
    return this.authority.roleOf(this.peer, this.credential) ?? 'reader'
  }

  /** Fires when the node stops. */
  get signal(): AbortSignal {
    return this.#stopping.signal
  }

  follows(model: string): boolean {
    return this.options.models?.includes(model) ?? true
  }

  requireRole(role: Role, action: string): void {
    if (atLeast(this.role, role)) return
    throw new WeightSyncError(
      'forbidden',
      `This node is a ${this.role}, and only a ${role} can ${action}. The owner can run \`weightsync allow ${this.peer} --role ${role}\`.`,
    )
  }

  report(cause: unknown, about: { model?: string; peer?: string } = {}): Problem {
    const { code, message } = toWeightSyncError(cause)
    const problem = problemOf(code, message, Date.now(), about)
    if (this.signal.aborted) return problem
    if (this.problems.unshift(problem) > REMEMBERED_PROBLEMS) this.problems.pop()
    this.emit('problem', problem)
    return problem
  }

  /** Background work, which `stop` waits for. Its failure is reported. */
  spawn(work: Promise<unknown>): void {
    this.#track(work.catch((error: unknown) => this.report(error)))
  }

  /** A public call: it ends when the caller's signal fires or the node stops, and fails with a named error. */
  call<T>(callers: AbortSignal | undefined, work: (signal: AbortSignal) => Promise<T>): Promise<T> {
    const result = withSignals([this.signal, callers], work).catch((error: unknown) => {
      throw callers?.aborted && error === callers.reason ? error : toWeightSyncError(error)
    })
    this.#track(result.catch(() => {}))
    // A promise of its own, so that a rejection which the caller ignores is still theirs to hear of.
    return result.then()
  }

  async stop(): Promise<void> {
    this.#stopping.abort(new WeightSyncError('stopped', 'The node has stopped.'))
    while (this.#tasks.size > 0) await Promise.all(this.#tasks)
    await this.store.idle()
  }

  #track(task: Promise<unknown>): void {
    this.#tasks.add(task)
    void task.then(() => this.#tasks.delete(task))
  }
}

export function problemOf(
  code: ErrorCode,
  message: string,
  time: number,
  about: { model?: string; peer?: string },
): Problem {
  // Cut first: half a surrogate pair could not be signed into a report.
  return { code, message: printable(printable(message).slice(0, 1990)), time: new Date(time).toISOString(), ...about }
}
