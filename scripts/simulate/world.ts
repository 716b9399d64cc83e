import type { Role } from '../../src/node/api.js'
import { Journal } from './journal.js'
import { SimulatedBucket } from './machine/bucket.js'
import { Machine, type Surroundings } from './machine/machine.js'
import { Network } from './machine/network.js'
import { Random } from './machine/random.js'
import { Timeline } from './machine/timeline.js'
import { Member } from './member.js'
import type { MemberPlan } from './plan.js'
import { Truth } from './truth.js'

/** Far more than any sound run of a few members takes. */
const MAX_EVENTS_PER_MEMBER = 400_000
/** The name at which the members of a mesh that was made offline look for each other. */
export const HOST = 'mesh.test'

const withVia = (plan: MemberPlan): MemberPlan => ({ ...plan, options: { ...plan.options, via: [`${HOST}:7447`] } })

/** Members on one simulated network, in one simulated time. */
export class World {
  readonly random: Random
  readonly timeline = new Timeline()
  readonly journal = new Journal(this.timeline)
  readonly truth = new Truth(this.journal)
  readonly network: Network
  /** The first is the owner. */
  readonly members: Member[] = []
  /** The frames that all members have sent, by kind. */
  readonly traffic = new Map<string, { messages: number; bytes: number }>()
  /** If the mesh was made offline. */
  tickets: Record<Role, string> | undefined
  #archive: { bucket: SimulatedBucket; isGiven(): boolean } | undefined
  readonly #machines = new Map<string, Machine>()

  constructor(seed: number) {
    this.random = new Random(seed)
    this.network = new Network(this.timeline, this.random.fork())
  }

  get owner(): Member {
    return this.members[0]
  }

  /** Whether the owner has changed its role or revoked it, or has tried to. */
  isFormerWriter(author: string): boolean {
    return this.members.some(({ peer, revoked, hasOtherRole }) => peer === author && (revoked || hasOtherRole))
  }

  /** `isGiven` says whether the next member has it, unless that one's plan does. */
  addBucket(isGiven = (): boolean => true): SimulatedBucket {
    this.#archive = { bucket: new SimulatedBucket(this.timeline), isGiven }
    return this.#archive.bucket
  }

  /** It is not started. With an `original`, it has that one's key. */
  add(given: MemberPlan, original?: Member): Member {
    const plan = this.#archive ? { hasArchive: this.#archive.isGiven(), ...given } : given
    const { timeline, network, journal, truth } = this
    const around: Surroundings = {
      timeline,
      network,
      bucket: this.#archive?.bucket,
      machines: this.#machines,
      count: (_, kind, bytes) => this.#count(kind, bytes),
    }
    const machine = new Machine(around, this.random.fork(), plan, original?.machine)
    const member = new Member(machine, plan, journal, truth, (author) => this.isFormerWriter(author))
    this.#machines.set(machine.port.ip, machine)
    this.members.push(member)
    member.note(
      `is a ${plan.role}: ${JSON.stringify({ ...plan.options, hasFolder: plan.hasFolder, listens: plan.listens, hasArchive: plan.hasArchive })}`,
    )
    return member
  }

  /** Makes the mesh offline. Its owner is held back. */
  async init(plan: MemberPlan): Promise<void> {
    const owner = this.add(withVia(plan))
    owner.isHeldBack = true
    this.tickets = await owner.machine.found()
  }

  /** The owner if it is the first, and else a member with a ticket: of `init`, or of the owner, who must be running. */
  async join(plan: MemberPlan): Promise<Member> {
    const inviter = this.members.at(0)?.node
    const member = this.add(this.tickets ? withVia(plan) : plan)
    // Until it has a ticket it must not start, or it would found a mesh of its own.
    member.isGone = member !== this.owner
    member.ticket = this.tickets?.[plan.role] ?? (await inviter?.invite({ role: plan.role, expires: 'never' }))
    member.isGone = false
    await member.start()
    return member
  }

  /** Looks now and then, for at most `ms`. Gives what `lacking` said last, which is empty on success. */
  async until(lacking: () => string[] | Promise<string[]>, ms: number): Promise<string[]> {
    const start = this.timeline.now
    for (;;) {
      const waited = this.timeline.now - start
      const found = await lacking()
      if (found.length === 0 || waited >= ms) return found
      await this.timeline.sleep(Math.min(5000, 50 + waited / 4))
    }
  }

  /** Runs the story in simulated time, to its end or to the first broken promise. */
  async run(story: () => Promise<void>): Promise<void> {
    const { timeline, journal } = this
    const unhandled = (error: unknown): void =>
      journal.check(false, 'no silent drop', `nobody handles ${(error as Error)?.stack?.split('\n', 4).join(' ')}`)
    const isEndless = (): boolean => timeline.events > MAX_EVENTS_PER_MEMBER * Math.max(4, this.members.length)
    let hasEnded = false
    let thrown: { error: unknown } | undefined
    process.on('unhandledRejection', unhandled)
    void story()
      .catch((error: unknown) => {
        thrown = { error }
      })
      .then(() => {
        hasEnded = true
      })
    await timeline.run(() => hasEnded || journal.failure !== undefined || isEndless()).catch(unhandled)
    process.off('unhandledRejection', unhandled)
    if (thrown) throw thrown.error
    journal.check(!isEndless(), 'bounded', 'the nodes are busy without end')
    journal.check(hasEnded, 'no silent drop', 'nothing is left to happen, and a call has not ended')
  }

  #count(kind: string, bytes: number): void {
    const sum = this.traffic.get(kind) ?? { messages: 0, bytes: 0 }
    sum.messages++
    sum.bytes += bytes
    this.traffic.set(kind, sum)
    this.journal.packet(bytes)
  }
}
