// Members under a scheduler: they start in any order, find each other by a name, come and go, and are forgotten.
import type { Random } from './machine/random.js'
import type { Member } from './member.js'
import { drawMember, type MemberPlan, type ModelPlan } from './plan.js'
import { reviewRevocations } from './revocations.js'
import type { Users } from './work.js'
import { HOST, type World } from './world.js'

const MAX_MEMBERS = 8

export const ephemeral = (plan: MemberPlan): MemberPlan => ({ ...plan, options: { ...plan.options, ephemeral: true } })

export class Cluster {
  readonly #world: World
  readonly #users: Users
  readonly #random: Random

  constructor(world: World, users: Users, random: Random) {
    this.#world = world
    this.#users = users
    this.#random = random
  }

  /** Mostly from tickets that were made offline, with an owner that may come late, and a name that lags behind. */
  async form([ownerPlan, ...others]: MemberPlan[]): Promise<void> {
    const [world, random] = [this.#world, this.#random]
    const { members, network, timeline } = world
    if (random.chance(0.75)) {
      await world.init(ownerPlan)
      const isListed = ({ plan, machine }: Member): boolean =>
        plan.listens && (machine.process ? this.#users.isOver || random.chance(0.7) : random.chance(0.3))
      network.names.set(HOST, () => members.filter(isListed).map(({ machine }) => machine.port.ip))
      timeline.at(timeline.now + random.scale(1, 100_000), () => {
        world.owner.isHeldBack = false
      })
    } else await world.join(ownerPlan)
    const plans = others.map((plan) => (random.chance(0.4) ? ephemeral(plan) : plan))
    await Promise.all(plans.map((plan) => timeline.sleep(random.scale(1, 2000)).then(() => world.join(plan))))
  }

  /** It goes on beside whatever comes next. */
  begin(): void {
    void this.#random.oneOf(this.#visit, this.#visit, this.#replaceWriter, this.#forget).call(this)
  }

  get #models(): ModelPlan[] {
    return this.#users.trainers.map(({ plan }) => plan)
  }

  async #visit(): Promise<void> {
    const random = this.#random
    const visitor = await this.#join(ephemeral(drawMember(random, this.#models)))
    await this.#world.timeline.sleep(random.scale(1, 5000))
    if (visitor && !this.#users.isOver) await this.#remove(visitor)
  }

  /** It comes back with a new key, an empty disk and another address. */
  async #replaceWriter(): Promise<void> {
    const old = this.#random.pick(this.#world.members.slice(1).filter(({ node }) => node?.role === 'writer'))
    if (old?.plan.role !== 'writer') return
    await this.#remove(old)
    await this.#join(old.plan)
  }

  async #forget(): Promise<void> {
    const { members, journal } = this.#world
    const writer = this.#random.pick(members.filter(({ node }) => node?.role === 'writer'))
    const whom = this.#random.oneOf<string | { offline: number }>(
      { offline: 0 },
      { offline: 2000 },
      this.#random.pick(members)?.peer ?? '',
    )
    const forgotten = await writer?.call(`forgets ${JSON.stringify(whom)}`, async () => writer.node?.forget(whom))
    const kept = writer?.node?.status().peers.filter(({ absence }) => absence) ?? []
    const isBack = (peer: string): boolean => members.some((each) => each.peer === peer && !each.isGone)
    for (const { peer } of forgotten ?? [])
      journal.check(isBack(peer) || kept.every((each) => each.peer !== peer), 'bounded', `${peer} is not forgotten`)
  }

  /** A writer publishes at once. */
  async #join(plan: MemberPlan): Promise<Member | undefined> {
    const { members, owner, tickets } = this.#world
    if (this.#users.isOver || !(tickets || owner.node) || members.filter(({ isGone }) => !isGone).length >= MAX_MEMBERS)
      return undefined
    const member = await this.#world.join(plan)
    const trainer = this.#random.pick(this.#users.trainers.filter(({ plan }) => member.follows(plan.name)))
    if (trainer && plan.role === 'writer' && !this.#users.isOver) await this.#users.publish(member, trainer)
    return member
  }

  async #remove(member: Member): Promise<void> {
    member.isGone = true
    reviewRevocations(this.#world)
    if (member.node && this.#random.chance(0.6)) await member.stop()
    else member.crash(this.#random.oneOf('kill', 'losePower'))
  }
}
