// An owner and a follower of one model, through one interface. A row asks for the state that it needs, and what the
// rows before it have left is used again.
import { rmSync } from 'node:fs'
import { isDeepStrictEqual } from 'node:util'
import { now } from '../speed/agent.js'
import type { Sample } from '../speed/results.js'
import type { Stage } from '../speed/stage.js'
import { daemonMember } from './daemon-members.js'
import { type Interface, libraryMember, type Member, pythonMember, type Reply, type Settings } from './member.js'
import type { Model } from './model.js'

/** One of the two. It runs while it has `settings`, and has joined while it has `dir`. */
class Party {
  dir?: string
  settings?: Settings
  #member?: Member
  readonly #make: () => Member

  constructor(make: () => Member) {
    this.#make = make
  }

  readonly call: Member['call'] = (op, ...given) => {
    this.#member ??= this.#make()
    return this.#member.call(op, ...given)
  }

  async stop(): Promise<void> {
    if (this.settings) await this.call('stop')
    this.settings = undefined
  }

  /** Its next start is that of a new member. */
  async erase(): Promise<void> {
    const folders = [this.dir, this.settings?.mirror]
    await this.stop()
    for (const folder of folders) if (folder) rmSync(folder, { recursive: true })
    this.dir = undefined
  }
}

export class Scene {
  readonly stage: Stage
  readonly build: string
  readonly model: Model
  readonly through: Interface
  readonly owner: Party
  readonly follower: Party
  /** The head's, or 0. */
  seq = 0
  /** Whether the head is a sparse step from the version before it. */
  canUndo = false
  #ticket?: string

  constructor(stage: Stage, build: string, model: Model, through: Interface) {
    this.stage = stage
    this.build = build
    this.model = model
    this.through = through
    ;[this.owner, this.follower] = [0, 1].map((side) => {
      const seat = { stage, side, build }
      const make = { python: pythonMember, library: libraryMember }
      return new Party(() =>
        through === 'api' || through === 'cli' ? daemonMember(seat, through) : make[through](seat),
      )
    })
  }

  /** Times `work` once all is idle. A member's reply has a closer time than this process can take. */
  async time(work: () => Promise<Reply | undefined> | Promise<void>): Promise<Sample> {
    const stalls = async (): Promise<number | undefined> => {
      if (this.through !== 'library') return undefined
      const replies = await Promise.all([this.owner, this.follower].map((party) => party.call('stall')))
      return Math.max(...replies.map(({ value }) => value ?? 0))
    }
    await this.stage.ready()
    await stalls()
    const began = now()
    const ms = (await work())?.ms ?? now() - began
    return { ms, stallMs: await stalls() }
  }

  async check(what: Party | string, loaded?: true): Promise<void> {
    const crc = typeof what === 'string' ? await this.model.crcOf(what) : (await what.call('crc', { loaded })).value
    if (crc !== this.model.crc) throw new Error('The weights that arrived differ from those that were published.')
  }

  /** No member, and no version. */
  async clear(): Promise<void> {
    await this.follower.erase()
    await this.owner.erase()
    this.seq = 0
    this.canUndo = false
  }

  async start(party: Party, settings: Settings = {}): Promise<void> {
    const isOwner = party === this.owner
    const listen = [`/ip4/${this.stage.place.hosts[isOwner ? 0 : 1].ip}/tcp/0`]
    party.dir ??= this.stage.newFolder()
    await party.call('start', { listen, ...settings, dir: party.dir, join: isOwner ? undefined : this.#ticket })
    party.settings = settings
  }

  /** The owner runs with these settings. */
  async withOwner(settings: Settings = {}): Promise<void> {
    if (isDeepStrictEqual(this.owner.settings, settings)) return
    await this.follower.stop()
    await this.owner.stop()
    await this.start(this.owner, settings)
  }

  /** The owner runs, and has at least so many versions. */
  async withVersions(count: number, settings?: Settings): Promise<void> {
    await this.withOwner(settings)
    while (this.seq < count) await (await this.next(this.seq > 0 ? 'sparse' : 'first'))()
  }

  /** Stops the follower, and gives the call that starts it and resolves once it serves the head. */
  async joining(settings?: Settings): Promise<() => Promise<void>> {
    await this.follower.stop()
    this.#ticket = (await this.owner.call('invite')).value
    if (this.through === 'python') await this.follower.call('blank', { file: this.model.file })
    return async () => {
      await this.start(this.follower, settings)
      if (this.seq > 0) await this.follower.call('reach', { seq: this.seq })
    }
  }

  /** Both run, and serve the head. Gives the folder of the follower's mirror, if it has one. */
  async withFollower({ mirror, ...settings }: Omit<Settings, 'mirror'> & { mirror?: true } = {}): Promise<string> {
    const had = this.follower.settings
    const wanted = { ...settings, ...(mirror && { mirror: had?.mirror ?? this.stage.newFolder() }) }
    if (!isDeepStrictEqual(had, wanted)) await (await this.joining(wanted))()
    return wanted.mirror ?? ''
  }

  /** Moves the model, and gives the call that publishes it and waits for the follower, if that runs and follows the head. */
  async next(step: 'first' | 'sparse' | 'dense', { fromFile = false } = {}): Promise<() => Promise<Reply>> {
    const { model, owner, follower } = this
    if (step !== 'first') model[`${step}Step`]()
    const take = (): Promise<Reply> => owner.call('take', { file: model.file })
    if (!fromFile) await take()
    return async () => {
      const reading = fromFile ? (await take()).ms : 0
      const waitFor = follower.settings && !follower.settings.channel ? 1 : undefined
      const { ms, value } = await owner.call('publish', { file: model.file, waitFor })
      this.seq = value
      this.canUndo = step === 'sparse'
      return { ms: reading + ms, value }
    }
  }
}
