// Times the user's route: a trainer's module to a follower's through two daemons, and a new daemon's first copy.
import { createReadStream, readFileSync, statSync } from 'node:fs'
import { setTimeout as delay } from 'node:timers/promises'
import type { Version } from '../../src/index.js'
import { Daemon } from '../mesh/daemon.js'
import { type Agent, now, withAgents } from './agent.js'
import type { Host, Link, Place } from './network.js'
import type { Sample, System } from './results.js'
import { withFolders } from './setup.js'

export interface ModuleSetup {
  python: string
  place: Place
  files: string[]
  tiles: number
  peers: ('xor-zstd' | 'gloo')[]
  /** How many steps to time with `async_publish`, after the others. */
  inBackground: number
}

type Reply = Omit<Sample, 'ms'> & { at: number; crc: number }

const start = ({ ip, prefix }: Host, dir: string, ...flags: string[]): Promise<Daemon> =>
  new Daemon(dir, prefix).start('--listen', `${ip}:0`, ...flags)

/** Resolves once background work, such as a snapshot, has ended. */
async function settle(...processes: { pid: number | undefined }[]): Promise<void> {
  const ticks = (): number =>
    processes
      .flatMap(({ pid }) => readFileSync(`/proc/${pid}/stat`, 'utf8').split(') ')[1].split(' ').slice(11, 13))
      .reduce((sum, field) => sum + Number(field), 0)
  for (let before = -Infinity; ticks() - before > 1; await delay(200)) before = ticks()
}

function peakBytes({ pid }: Daemon): number {
  return 1024 * Number(/VmHWM:\s+(\d+)/.exec(readFileSync(`/proc/${pid}/status`, 'utf8'))?.[1])
}

class ModulePair {
  readonly #setup: ModuleSetup
  readonly #trainer: Agent
  readonly #follower: Agent
  readonly #daemons: Daemon[]
  #held = 0

  constructor(setup: ModuleSetup, trainer: Agent, follower: Agent, daemons: Daemon[]) {
    this.#setup = setup
    this.#trainer = trainer
    this.#follower = follower
    this.#daemons = daemons
  }

  async connect(): Promise<void> {
    const { files, tiles, peers, place } = this.#setup
    await Promise.all([this.#trainer, this.#follower].map((agent) => agent.call('build', { file: files[0], tiles })))
    const [here, there] = place.hosts.map(({ ip }, at) => ({ ip, dir: this.#daemons[at].dir }))
    for (const name of ['weightsync', ...peers]) {
      const address = await this.#trainer.call('system', { name, method: 'listen', ...here })
      await Promise.all([
        this.#trainer.call('system', { name, method: 'accept' }),
        this.#follower.call('system', { name, method: 'connect', address, ...there }),
      ])
    }
  }

  /** Each system passes the same step on. For a peer, the follower's module is first put back a step. */
  async step(index: number): Promise<[System, Sample][]> {
    const { files, peers } = this.#setup
    await this.#trainer.call('load', { file: files[index] })
    const samples: [System, Sample][] = [['weightsync', await this.#time('weightsync')]]
    for (const name of peers) {
      await this.#follower.call('load', { file: files[this.#held] })
      samples.push([name, await this.#time(name)])
    }
    this.#held = index
    return samples
  }

  async stepInBackground(index: number): Promise<Sample> {
    await this.#trainer.call('load', { file: this.#setup.files[index] })
    const sample = await this.#time('weightsync', { background: true })
    return { ...sample, ...(await this.#trainer.call<object>('copy')) }
  }

  async #time(name: string, options = {}): Promise<Sample> {
    const { place } = this.#setup
    await settle(this.#trainer, this.#follower, ...this.#daemons)
    const before = place.sent()
    const [received, { at, ...sent }] = await Promise.all([
      this.#follower.call<Reply>('system', { name, method: 'receive' }),
      this.#trainer.call<Reply>('system', { name, method: 'send', ...options }),
    ])
    const wireBytes = before && (place.sent() ?? 0) - before
    const [ours, theirs] = await Promise.all([this.#trainer, this.#follower].map((agent) => agent.call<Reply>('check')))
    if (ours.crc !== theirs.crc) throw new Error(`With ${name}, the follower's module differs from the trainer's.`)
    const memory = name === 'weightsync' ? { peakBytes: peakBytes(this.#daemons[1]) } : {}
    return { ms: received.at - at, wireBytes, ...sent, ...memory }
  }
}

/** Times steps 1 to `count`, after two untimed ones. */
export function timeModules(setup: ModuleSetup, link: Link, count: number): Promise<Map<System, Sample[]>> {
  const { python, place, inBackground } = setup
  const client = ['env', 'PYTHONPATH=clients/python/src', python, '-B', 'bench/speed/peers/modules.py']
  place.shape()
  return withFolders(async (newFolder) => {
    const owner = await start(place.hosts[0], newFolder())
    const daemons = [owner, await start(place.hosts[1], newFolder(), '--join', await owner.invite())]
    const commands = place.hosts.map(({ prefix }) => [...prefix, ...client])
    return withAgents(commands, async (trainer, follower) => {
      const results = new Map<System, Sample[]>()
      const note = (system: System, sample: Sample): unknown =>
        results.set(system, [...(results.get(system) ?? []), sample])
      const pair = new ModulePair(setup, trainer, follower, daemons)
      await pair.connect()
      for (const index of [2, 0]) await pair.step(index)
      place.shape(link)
      for (let index = 1; index <= count; index++) for (const timed of await pair.step(index)) note(...timed)
      for (let back = 1; back <= inBackground; back++)
        note('weightsync-async', await pair.stepInBackground(count - back))
      return results
    }).finally(() => Promise.all(daemons.map((daemon) => daemon.stop('SIGKILL'))))
  })
}

/** Times new daemons, each from the start of its process until the model is stored and live. */
export function timeJoiners(place: Place, file: string, link: Link, count: number): Promise<Sample[]> {
  return withFolders(async (newFolder) => {
    const owner = await start(place.hosts[0], newFolder())
    await owner.call('POST', 'versions', { body: { length: statSync(file).size, chunks: createReadStream(file) } })
    const ticket = await owner.invite()
    const samples: Sample[] = []
    place.shape(link)
    while (samples.length < count) {
      await settle(owner)
      const [before, began] = [place.sent(), now()]
      const joiner = await start(place.hosts[1], newFolder(), '--join', ticket)
      const { modelBytes } = await joiner.call<Version>('GET', 'wait', { query: { version: 1 } })
      const wireBytes = before && (place.sent() ?? 0) - before
      samples.push({ ms: now() - began, modelBytes, wireBytes, peakBytes: peakBytes(joiner) })
      await joiner.stop()
    }
    await owner.stop('SIGKILL')
    return samples
  })
}
