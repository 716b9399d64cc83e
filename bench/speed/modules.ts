// The user's route: a trainer's module to a follower's, in two Python processes, through two daemons.
import { join } from 'node:path'
import { MODEL } from '../mesh/common.js'
import type { Daemon } from '../mesh/daemon.js'
import { type Agent, now } from './agent.js'
import type { Sample } from './results.js'
import { type Contender, processorMs, type Stage } from './stage.js'

/** Those that can take turns with weightsync between the same two modules. */
export const MODULE_PEERS = ['xor-zstd', 'script', 'gloo']

export interface PairSetup {
  /** What weightsync is called in the results, and its checkout. */
  system: string
  build: string
  /** Real steps, or a Llama's tensors with synthetic ones. */
  workload: { files: string[] } | { parameters: number; share: number; device: string }
  peers?: string[]
  /** For both daemons. */
  flags?: string[]
  /** For the trainer: the options of `connect`, and whether FSDP2 wraps its module. */
  connect?: { baseline: 'device' }
  isSharded?: boolean
}

type Reply = Omit<Sample, 'ms'> & { at: number; crc: number }

export class ModulePair {
  readonly daemons: Daemon[]
  /** The first version, from `publish` to the follower's module. */
  first: Sample = { ms: Number.NaN }
  readonly #stage: Stage
  #setup: PairSetup
  /** The trainer and the follower. */
  readonly #agents: Agent[]
  #held = 0

  private constructor(stage: Stage, setup: PairSetup, daemons: Daemon[]) {
    const client = `PYTHONPATH=${join(setup.build, 'clients/python/src')}`
    this.daemons = daemons
    this.#stage = stage
    this.#setup = setup
    this.#agents = [0, 1].map((side) =>
      stage.agent(side, ['env', client, stage.python, '-B', 'bench/speed/peers/modules.py']),
    )
  }

  /** As a `learner`, the second process contributes and loads, and does not follow. */
  static async start(stage: Stage, setup: PairSetup, role: 'reader' | 'learner' = 'reader'): Promise<ModulePair> {
    const { build, workload, peers = [], flags = [], connect } = setup
    const owner = await stage.daemon(0, build, ...flags)
    const daemons = [owner, await stage.daemon(1, build, ...flags, '--join', await owner.invite(role))]
    const pair = new ModulePair(stage, setup, daemons)
    const [trainer, follower] = pair.#agents
    const systems = ['weightsync', ...peers]
    await Promise.all(pair.#agents.map((agent) => agent.call('build', { workload, systems })))
    const [here, there] = stage.place.hosts.map(({ ip }, side) => ({ ip, dir: daemons[side].dir }))
    for (const name of systems) {
      const began = now()
      const address = await trainer.call('system', { name, method: 'listen', ...here, options: connect })
      const publishMs = now() - began
      await Promise.all([
        trainer.call('system', { name, method: 'accept' }),
        follower.call('system', { name, method: 'connect', address, ...there, follows: role === 'reader' }),
      ])
      if (name === 'weightsync') pair.first = { ms: now() - began, publishMs }
    }
    return pair
  }

  /** The trainer connects anew, and drops the peers. Its first step then goes whole. */
  async changeTrainer(trainer: Pick<PairSetup, 'system' | 'connect' | 'isSharded'>): Promise<void> {
    this.#setup = { ...this.#setup, peers: [], ...trainer }
    const { connect: options, isSharded } = trainer
    await this.#agents[0].call('reconnect', { dir: this.daemons[0].dir, options, is_sharded: isSharded })
  }

  /** Each system passes the same step on. For a peer, the follower's module is first put back. */
  readonly step: Contender = async (step) => {
    const [trainer, follower] = this.#agents
    await trainer.call('move', { start: this.#held, end: step })
    const samples = { [this.#setup.system]: await this.#time('weightsync') }
    for (const name of this.#setup.peers ?? []) {
      await follower.call('move', { start: step, end: this.#held })
      samples[name] = await this.#time(name)
    }
    this.#held = step
    return samples
  }

  /** Goes back over the steps with `async_publish`. The first is not timed. No peer can take a turn after this. */
  async stepsInBackground(): Promise<Sample[]> {
    const samples: Sample[] = []
    while (this.#held > 0) {
      await this.#agents[0].call('move', { start: this.#held, end: --this.#held })
      samples.push(await this.#time('weightsync', { background: true }))
    }
    return samples.slice(1)
  }

  /** Both processes contribute, one this step and one the next, and load what the writer merges from them. */
  readonly round: Contender = async (step) => {
    await this.daemons[0].call('PATCH', 'policy', { json: { quorum: 2 } })
    await Promise.all(this.#agents.map((agent, side) => agent.call('move', { start: 0, end: step + side })))
    await this.#stage.ready()
    const { seq: base } = (await this.daemons[0].status()).models[MODEL]
    const replies = await Promise.all(
      this.#agents.map((agent) =>
        agent.call<{ at: number; done: number }>('system', { name: 'weightsync', method: 'round', base }),
      ),
    )
    await this.#check('a merge')
    const ms = Math.max(...replies.map(({ done }) => done)) - Math.min(...replies.map(({ at }) => at))
    return { [this.#setup.system]: { ms } }
  }

  async #time(name: string, options = {}): Promise<Sample> {
    const [trainer, follower] = this.#agents
    const { place } = this.#stage
    await this.#stage.ready()
    const [sentBefore, usedBefore] = [place.sent(), processorMs(this.daemons)]
    const [received, { at, ...sent }] = await Promise.all([
      follower.call<Reply>('system', { name, method: 'receive' }),
      trainer.call<Reply>('system', { name, method: 'send', ...options }),
    ])
    const sample = { ms: received.at - at, wireBytes: sentBefore && (place.sent() ?? 0) - sentBefore, ...sent }
    if (name === 'weightsync') await this.#stage.settle()
    const cpuMs = name === 'weightsync' ? processorMs(this.daemons) - usedBefore : undefined
    await this.#check(name)
    return { ...sample, cpuMs }
  }

  async #check(after: string): Promise<void> {
    const [ours, theirs] = await Promise.all(this.#agents.map((agent) => agent.call<Reply>('check')))
    if (ours.crc !== theirs.crc) throw new Error(`After ${after}, the follower's module differs from the trainer's.`)
  }
}
