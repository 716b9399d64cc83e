// A member of the mesh, as a user works it through one interface.
import { join } from 'node:path'
import { type Agent, now, script } from '../speed/agent.js'
import type { Stage } from '../speed/stage.js'

export const INTERFACES = ['cli', 'python', 'library', 'api'] as const
export type Interface = (typeof INTERFACES)[number]

export interface Settings {
  mirror?: string
  channel?: string
  archive?: string
  maxMemory?: number
  listen?: string[]
}

/** An interface has those that its rows need. */
export interface Ops {
  start(settings: Settings & { dir: string; join?: string }): unknown
  stop(): unknown
  invite(): Promise<string>
  /** Reads a checkpoint into the program's own tensors. A learner first loads its `base`. */
  take(given: { file: string; base?: number }): unknown
  /** Makes tensors of zeros in that checkpoint's layout, for `load` and for a follower. */
  blank(given: { file: string }): unknown
  /** Publishes what it took, or if it has no tensors, the file. Gives the `seq`. */
  publish(given: { file: string; waitFor?: number }): Promise<number>
  /** Resolves once it serves that version. */
  reach(given: { seq: number }): unknown
  load(): unknown
  export(given: { path: string }): unknown
  rollback(given: { version: number }): Promise<number>
  promote(given: { waitFor?: number }): unknown
  setQuorum(given: { quorum: number }): unknown
  contribute(given: { file: string; base: number }): unknown
  verify(): unknown
  /** The milliseconds from when that version went live until its archive had it, by the log. */
  archived(given: { seq: number }): Promise<number>
  /** The `seq` that its status shows. */
  status(): Promise<number | null | undefined>
  /** Of the weights that it serves, or of those that `load` filled. */
  crc(given: { loaded?: true }): Promise<number>
  /** The event loop's longest since the last call. */
  stall(): number
}

export const CHANNEL = 'stable'

export interface Reply<T = unknown> {
  /** Taken in the process that made the call. */
  ms: number
  value: T
}

export interface Member {
  call<Op extends keyof Ops>(op: Op, ...given: Parameters<Ops[Op]>): Promise<Reply<Awaited<ReturnType<Ops[Op]>>>>
}

/** Where a member runs, and which checkout. */
export interface Seat {
  stage: Stage
  side: number
  build: string
}

/** Those that it lacks do nothing. */
export function memberOf(ops: Partial<Ops>): Member {
  return {
    async call(op, ...[given]) {
      const began = now()
      const value = (await ops[op]?.(given as never)) as never
      return { ms: now() - began, value }
    },
  }
}

/** Each start is that of a new process, as a daemon's is. */
export function libraryMember({ stage, side, build }: Seat): Member {
  let agent: Agent | undefined
  return {
    async call(op, ...given) {
      if (op === 'start') agent = stage.agent(side, [...script('../actions/library-agent.js'), build])
      if (!agent) return { ms: 0, value: undefined as never }
      const reply = await agent.call<never>('call', { name: op, given: given[0] })
      if (op === 'stop') {
        await stage.stop(agent)
        agent = undefined
      }
      return reply
    },
  }
}

/** One process with torch, whose daemons are those of `weightsync.start`. */
export function pythonMember({ stage, side, build }: Seat): Member {
  const client = `PYTHONPATH=${join(build, 'clients/python/src')}`
  const agent = stage.agent(side, ['env', client, stage.python, '-B', 'bench/speed/peers/member.py'])
  const daemon = { pid: 0, stop: async () => {} }
  return {
    async call(op, ...given) {
      if (op === 'stop' && daemon.pid) await stage.stop(daemon)
      const reply = await agent.call<Reply<never>>('call', { name: op, given: given[0] ?? {} })
      if (op === 'start') stage.add(Object.assign(daemon, { pid: reply.value }))
      if (op === 'stop') daemon.pid = 0
      return reply
    },
  }
}
