// What must come true, with nobody's help, once the faults have stopped.
import { withManifest } from '../../src/checkpoints/tree/manifest.js'
import type { ModelStatus } from '../../src/node/api.js'
import { CHANNEL } from './fleet.js'
import type { Member } from './member.js'
import { plainMember, roomToServe } from './plan.js'
import { Trainer } from './trainer.js'
import { ROUND_MS, type Users } from './work.js'
import type { World } from './world.js'

/** It inherits no companion file, of which a flipped bit may have taken the only copy. */
const WHOLE_FOLDER = withManifest(new Map(), { files: {}, whole: true })
/** A member that was long away is dialled again within five minutes. */
const BOUND_MS = 420_000
/** In a smaller model, a few dense steps are not enough for a snapshot. */
const TURN_OVER_BYTES = 100_000
const NO_ROOM = ['over_budget']

export class Aftermath {
  readonly #world: World
  readonly #users: Users

  constructor(world: World, users: Users) {
    this.#world = world
    this.#users = users
  }

  async check(): Promise<void> {
    this.#users.isOver = true
    await this.#bringBack()
    await this.#require(
      'a call has not ended',
      () => this.#world.members.flatMap(({ name, calls }) => [...calls].map(({ label }) => `${name} ${label}`)),
      'no silent drop',
    )
    await this.#unpin()
    await this.#endChannels()
    await this.#require('members differ', () => this.#behind(true))
    await this.#closeRounds()
    for (const trainer of this.#users.trainers) await this.#publish(trainer)
    // A writer that was restored from a backup has only now a version, without which it clears none.
    await this.#clearChannels()
    await this.#closeRounds()
    await this.#require('members differ after a last publish', () => this.#behind(false))
    await this.#keepRevokedOut()
    await this.#require('something is still held', () => this.#members.flatMap((member) => leaksOf(member)), 'bounded')
    await this.#admitNewcomer()
    await Promise.all(this.#world.members.map((member) => member.stop()))
  }

  get #members(): Member[] {
    return this.#world.members.filter(({ isGone, revoked }) => !isGone && !revoked)
  }

  async #require(
    what: string,
    lacking: () => string[],
    promise: 'convergent' | 'bounded' | 'no silent drop' = 'convergent',
  ): Promise<void> {
    const found = await this.#world.until(lacking, BOUND_MS)
    this.#world.journal.check(
      found.length === 0,
      promise,
      `${BOUND_MS / 1000} s after the faults stopped, ${what}: ${found.join('; ')}`,
    )
  }

  async #bringBack(): Promise<void> {
    const { members } = this.#world
    await this.#require('a member cannot start', () => {
      for (const member of members) {
        member.closeAll()
        // Whether it is a member is anybody's guess, so nothing is owed to it.
        if (member.revoked === 'perhaps' && !member.isGone) member.crash('kill')
        member.isGone ||= member.revoked === 'perhaps'
        if (member.revoked !== 'sure' || member.hasJoined) void member.start()
      }
      return this.#members.filter(({ node }) => !node).map(({ name }) => name)
    })
  }

  async #unpin(): Promise<void> {
    for (const member of this.#members) {
      member.closeAll()
      for (const [model, { pins }] of Object.entries(member.node?.status().models ?? {}))
        for (const pin of Object.keys(pins))
          await member.call(`unpins ${pin}`, async () => member.node?.model(model).unpin(pin))
    }
  }

  /** What a channel names takes room, as a pin does. */
  async #endChannels(): Promise<void> {
    const { operator } = this.#users
    await operator.resumeAll(this.#members)
    await this.#require('a channel, deletion or policy is lost', () => operator.lostRules(this.#members))
    await this.#require('a deleted model lives on', () => operator.undeleted(this.#members))
    await this.#require('a channel is not served', () => operator.offTarget(this.#members))
    await this.#clearChannels()
  }

  async #clearChannels(): Promise<void> {
    for (const { plan } of this.#users.trainers) {
      const writer = this.#writerOf(plan.name)
      const model = writer?.node?.model(plan.name)
      if (writer && model?.channels().some(({ version }) => version))
        await writer.call(`clears the channel of ${plan.name}`, () => model.clearChannel(CHANNEL))
    }
  }

  /** `excusesLoss`: a flipped bit may have taken the only copy of a head. Its holder must then say so. */
  #behind(excusesLoss: boolean, members = this.#members): string[] {
    const hasFlips = this.#world.members.some(({ flipped }) => flipped.size > 0)
    const statuses = members.map((member) => ({ member, models: member.node?.status().models ?? {} }))
    return this.#users.trainers.flatMap(({ plan: { name } }) => {
      const holders = statuses
        .filter(({ member }) => member.follows(name))
        .map(({ member, models }) => ({ member, status: ofHead(member, models[name]) }))
      // With nothing older to go back to, a node keeps a former writer's work, which the others refuse.
      const isRefused = holders.some(({ status }) => status?.problem?.code === 'revoked')
      const isAlone = ({ member, status }: (typeof holders)[number]): boolean =>
        member.hasOtherRole &&
        (member.plan.options.channel
          ? isRefused && !!status?.id
          : member.node?.model(name).version?.author === member.peer) &&
        holders.every((other) => other.member === member || !other.status?.id)
      const isDisowned = holders.every(({ status }) => !status?.id || status.problem?.code === 'revoked')
      if (holders.some(isAlone) || (isDisowned && holders.some(({ status }) => status?.id))) return []
      const [best] = holders
        .flatMap(({ status }) => (status?.id ? status : []))
        .sort((a, b) => b.seq - a.seq || (String(a.id) < String(b.id) ? -1 : 1))
      const isLost =
        (excusesLoss || this.#writersOf(name).length === 0) &&
        hasFlips &&
        holders.some(({ status }) => ['damaged', 'gone'].includes(status?.problem?.code ?? ''))
      return holders.flatMap(({ member, status }) => {
        const { id, seq = 0, ready, lag, problem } = status ?? {}
        const isThere = best ? id === best.id && ready && lag === 0 && !problem : !problem
        if (isThere || isLost || (member.plan.isStarved && NO_ROOM.includes(problem?.code ?? ''))) return []
        return `${member.name} has ${name}@${seq}, and the best is ${best?.seq} (lag ${lag}, ${problem?.message ?? 'no problem'})`
      })
    })
  }

  #writersOf(model: string): Member[] {
    return this.#members.filter(
      (member) => member.plan.role === 'writer' && !member.hasOtherRole && member.follows(model),
    )
  }

  #writerOf(model: string): Member | undefined {
    return this.#world.random.pick(this.#writersOf(model))
  }

  async #closeRounds(): Promise<void> {
    for (const {
      plan: { name },
    } of this.#users.trainers) {
      const writer = this.#writerOf(name)
      const model = writer?.node?.model(name)
      const queued = async (): Promise<number> => (await model?.round())?.contributions.length ?? 0
      // Nothing can be merged into a head of which a flipped bit has taken the only copy.
      const isLost = writer?.flipped.size && !model?.version
      if (!writer || !model || isLost || (await queued()) === 0) continue
      await writer.call(`shortens the rounds of ${name}`, () =>
        model.setPolicy({ deadline: ROUND_MS, takeover: ROUND_MS, minimum: 1 }),
      )
      const closes = async (): Promise<boolean> => {
        let waited = 0
        for (; waited < BOUND_MS && (await queued()) > 0; waited += ROUND_MS) await this.#world.timeline.sleep(ROUND_MS)
        return waited < BOUND_MS
      }
      if (await closes()) continue
      // A stale contribution's base is one more copy, for which neither budget may have room.
      if (writer.plan.options.maxDisk && writer.plan.options.maxMemory)
        await writer.call(`refuses stale work for ${name}`, () => model.setPolicy({ maxStaleness: 0 }))
      this.#world.journal.check(await closes(), 'convergent', `a round of ${name} never closes`)
    }
  }

  /** Until it is past every head, since one that is lost for good is still a head. */
  async #publish(trainer: Trainer): Promise<void> {
    const { name } = trainer.plan
    const writer = this.#writerOf(name)
    if (!writer) return
    const heads = await Promise.all(this.#members.map(({ node }) => node?.model(name).log({ limit: 1 })))
    const highest = Math.max(0, ...heads.map((log) => log?.[0]?.seq ?? 0))
    for (let seq = 0; seq <= highest; ) {
      const published = await this.#users.publish(writer, trainer, { files: WHOLE_FOLDER })
      this.#world.journal.check(
        published,
        'convergent',
        `${writer.name} cannot publish ${name} after the faults have stopped`,
      )
      seq = published?.seq ?? Infinity
    }
  }

  async #keepRevokedOut(): Promise<void> {
    const { members, truth, timeline } = this.#world
    const revoked = members.filter((member) => member.revoked === 'sure')
    if (revoked.length === 0) return
    const knows = ({ name, node }: Member): string[] =>
      node
        ?.status()
        .peers.flatMap(({ peer }) =>
          revoked.some((member) => member.peer === peer) ? `${name} takes ${peer} for a member` : [],
        ) ?? []
    await this.#require('a revocation is undone', () => this.#members.flatMap(knows))
    for (const member of revoked)
      for (const trainer of this.#users.trainers)
        await this.#users.publish(member, trainer, {}, (tag) => truth.forbidden.add(tag))
    await timeline.sleep(3000)
    for (const member of revoked) await member.stop()
  }

  /** Where all who stay are short of disk, two clients publish until the snapshots that those have now are reclaimed. */
  async #turnOver({ plan }: Trainer, followers: Member[]): Promise<void> {
    const writer = this.#writerOf(plan.name)
    const holders = followers.filter((member) => member.follows(plan.name))
    if (
      !writer ||
      plan.bytes < TURN_OVER_BYTES ||
      holders.length === 0 ||
      holders.some((member) => !member.plan.options.maxDisk)
    )
      return
    const trainer = new Trainer({ ...plan, density: 1 }, this.#world.random)
    for (let round = 0; round < 5; round++) {
      await Promise.all([1, 2].map(() => this.#users.publish(writer, trainer)))
      await this.#require('members differ after two clients have published', () => this.#behind(false))
    }
  }

  /** Often with the writers gone, so that it must get all that it needs from followers. */
  async #admitNewcomer(): Promise<void> {
    const { owner, random, timeline } = this.#world
    const followers = this.#members.filter(({ node, plan }) => node?.role !== 'writer' && !plan.isStarved)
    const newcomer = this.#world.add(plainMember('reader'))
    newcomer.isGone = true
    newcomer.ticket = await owner.node?.invite({ expires: 'never' })
    const stopped: Member[] = []
    const contact = followers.find(({ plan, flipped }) => plan.listens && flipped.size === 0)?.node?.addresses[0]
    if (contact && random.chance(0.75)) {
      for (const trainer of this.#users.trainers) await this.#turnOver(trainer, followers)
      await timeline.sleep(3000)
      await owner.call('allows the newcomer', async () => owner.node?.allow(newcomer.peer))
      await this.#require('the roster has not spread', () =>
        followers.filter(({ node }) => !node?.isMember(newcomer.peer)).map(({ name }) => name),
      )
      newcomer.ticket = contact
      stopped.push(...this.#members.filter((member) => !followers.includes(member)))
      for (const writer of stopped) {
        await writer.stop()
        writer.isGone = true
      }
    }
    newcomer.isGone = false
    await newcomer.start()
    this.#world.journal.check(newcomer.node, 'convergent', 'a new node cannot join')
    if (stopped.length > 0 && (await this.#waitsForWriter(newcomer, followers))) {
      for (const writer of stopped) writer.isGone = false
      await this.#bringBack()
    }
    await this.#require('a new node is behind', () => this.#behind(false))
  }

  /** It may, and must say so, where no follower has had room for all the versions between two signed snapshots. */
  async #waitsForWriter(newcomer: Member, followers: Member[]): Promise<boolean> {
    const plans = this.#users.trainers.map(({ plan }) => plan)
    const isCramped = (member: Member): boolean =>
      member.hasBeenFull ||
      (member.plan.options.maxDisk ?? Infinity) < roomToServe(plans.filter(({ name }) => member.follows(name)))
    const cramped = plans.filter(({ name }) => followers.filter((member) => member.follows(name)).every(isCramped))
    if (cramped.length === 0 || (await this.#world.until(() => this.#behind(false), 60_000)).length === 0) return false
    return cramped.some(({ name }) => newcomer.node?.status().models[name]?.problem?.message.includes('Start a writer'))
  }
}

/** A node on a channel owes the others its head. */
function ofHead({ plan }: Member, status: ModelStatus | undefined): ModelStatus | undefined {
  if (!status || !plan.options.channel) return status
  const { head, problem } = status
  const isOwn = problem?.code === 'not_found'
  return { ...status, id: head?.id ?? null, seq: head?.seq ?? 0, ready: true, lag: 0, problem: isOwn ? null : problem }
}

function leaksOf({ name, node, plan, machine }: Member): string[] {
  if (!node) return []
  const { memory, disk, models } = node.status()
  const inMemory = Object.values(models).filter(({ held }) => held === 'memory')
  const live = inMemory.reduce((sum, { modelBytes }) => sum + modelBytes, plan.hasFolder ? 0 : disk.used)
  const isAnyOnDisk = Object.values(models).some(({ held }) => held === 'disk')
  const { env, transport } = machine.process ?? {}
  return [
    ...(memory.used === live || plan.options.channel
      ? []
      : [`${name} counts ${memory.used - live} bytes of memory beside its weights`]),
    ...(isAnyOnDisk || plan.options.channel || machine.disk.scratchCount === 0
      ? []
      : [`${name} has a working file open`]),
    ...(disk.reserved === 0 ? [] : [`${name} has ${disk.reserved} bytes reserved`]),
    ...([...(transport?.unanswered.values() ?? [])].some((since) => (env?.now() ?? 0) - since > 1000)
      ? [`${name} has not answered a frame`]
      : []),
  ]
}
