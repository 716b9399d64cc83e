// What must come true, with nobody's help, once the faults have stopped.

import { isDeepStrictEqual } from 'node:util'
import { withManifest } from '../../src/checkpoints/tree/manifest.js'
import type { MemberStatus, ModelStatus, Problem, Published, Version, VersionRef } from '../../src/node/api.js'
import { DEFAULT_POLICY } from '../../src/node/rounds/rules.js'
import { type Archiving, uncopiedBy } from './archiving.js'
import { ephemeral } from './cluster.js'
import { NO_COPY, suppliersOf } from './copies.js'
import { CHANNEL } from './fleet.js'
import type { Member } from './member.js'
import { policyFor } from './merges.js'
import { type ModelPlan, plainMember } from './plan.js'
import { Trainer } from './trainer.js'
import type { Users } from './work.js'
import type { World } from './world.js'

/** It inherits no companion file, of which a flipped bit may have taken the only copy. */
const WHOLE_FOLDER = withManifest(new Map(), { files: {}, whole: true })
/** A member that was long away is dialled again within five minutes. */
const BOUND_MS = 420_000
/** In a smaller model, a few dense steps are not enough for a snapshot. */
const TURN_OVER_BYTES = 100_000

export class Aftermath {
  readonly #world: World
  readonly #users: Users
  readonly #archiving: Archiving | undefined
  readonly #enlarged = new Set<Member>()

  constructor(world: World, users: Users, archiving?: Archiving) {
    this.#archiving = archiving
    this.#world = world
    this.#users = users
  }

  async check(isCluster = false): Promise<void> {
    this.#world.owner.isHeldBack = false
    this.#users.isOver = true
    this.#users.operator.noteStored(this.#members)
    await this.#bringBack()
    await this.#require(
      'a call has not ended',
      () => this.#world.members.flatMap(({ name, calls }) => [...calls].map(({ label }) => `${name} ${label}`)),
      'no silent drop',
    )
    await this.#unpin()
    await this.#checkDecisions()
    await this.#require('members differ', () => this.#behind())
    for (const trainer of this.#users.trainers) await this.#publish(trainer)
    for (const trainer of this.#users.trainers) await this.#closeRound(trainer)
    if (this.#world.truth.hasContributions)
      await this.#require('members differ after a last round', () => this.#behind())
    await this.#keepRevokedOut()
    // Each by itself: members that keep trying for a lost version take turns at reserving room for it.
    for (const member of this.#members) await this.#require('something is still held', () => leaksOf(member), 'bounded')
    if (isCluster) await this.#passThrough()
    if (isCluster) await this.#forgetTheGone()
    if (this.#archiving) await this.#require('the archive is behind', () => uncopiedBy(this.#members))
    await this.#archiving?.noteOwed(this.#members)
    await this.#admitNewcomer()
    // What the archive has lost, a writer puts back at its clean stop.
    if (this.#world.random.chance(0.3) && !this.#archiving) await this.#loseOneInSilence()
    await Promise.all(this.#world.members.map((member) => member.stop()))
    await this.#archiving?.checkRestore()
  }

  get #members(): Member[] {
    return this.#world.members.filter(({ isGone, revoked }) => !isGone && !revoked)
  }

  get #models(): ModelPlan[] {
    return this.#users.trainers.map(({ plan }) => plan)
  }

  async #require(
    what: string,
    lacking: () => string[] | Promise<string[]>,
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
        member.sinkFault = undefined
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

  async #checkDecisions(): Promise<void> {
    const { operator } = this.#users
    await operator.resumeAll(this.#members)
    await this.#require('a channel, deletion or policy is lost', () => operator.lostRules(this.#members))
    await this.#require('a deleted model lives on', () => operator.undeleted(this.#members))
    await this.#require('a channel is not served', () => operator.offTarget(this.#members, this.#models))
  }

  /** What a channel names takes room, as a pin does. So it is the operator's remedy when a node says that it has none. */
  async #clearChannels(): Promise<boolean> {
    let hasCleared = false
    for (const { name } of this.#models) {
      const writer = this.#writerOf(name)
      const model = writer?.node?.model(name)
      if (!writer || !model?.head || !model.channels().some(({ version }) => version)) continue
      await writer.call(`clears the channel of ${name}`, () => model.clearChannel(CHANNEL))
      this.#archiving?.noteCleared(name)
      hasCleared = true
    }
    const naming = ({ name, node }: Member): string[] =>
      Object.values(node?.status().models ?? {}).flatMap(({ channels }) => (channels[CHANNEL] ? name : []))
    if (hasCleared) await this.#world.until(() => this.#members.flatMap(naming), 30_000)
    return hasCleared
  }

  async #behind(): Promise<string[]> {
    const members = this.#members
    const statuses = members.map((member) => ({ member, models: member.node?.status().models ?? {} }))
    const found: string[] = []
    for (const { name } of this.#models) {
      const holders = statuses
        .filter(({ member }) => member.follows(name))
        .map(({ member, models }) => ({ member, status: ofHead(member, models[name]) }))
      const following = holders.map(({ member }) => member)
      found.push(...(this.#archiving?.unaware(name, following) ?? []))
      // With nothing older to go back to, a node keeps a former writer's work, which the others refuse.
      const keepers = holders.filter(({ status }) => status?.id)
      const isDisowned = ({ member, status }: (typeof holders)[number]): boolean =>
        status?.problem?.code === 'revoked' &&
        this.#world.isFormerWriter(member.node?.model(name).head?.version.author ?? '')
      // One that has yet to refuse it may still fetch it, and the owner then names it after all.
      const haveRefused = holders.every(({ status }) => ['revoked', 'damaged'].includes(status?.problem?.code ?? ''))
      if (keepers.length > 0 && keepers.every(isDisowned) && haveRefused) continue
      const [best] = holders
        .flatMap(({ status }) => (status?.id ? status : []))
        .sort((a, b) => b.seq - a.seq || (String(a.id) < String(b.id) ? -1 : 1))
      const hasLostHigher = holders.some(
        ({ status }) => status?.problem?.code === 'damaged' && !status.id && (status.head?.seq ?? 0) > best?.seq,
      )
      for (const { member, status } of holders) {
        const { id, seq = 0, head, ready, lag, problem, transfer } = status ?? {}
        // A fetch that is under way may yet bring a version that nobody reports any more.
        if (!problem && !transfer && (!best || (id === best.id && ready && lag === 0))) continue
        if (problem?.code === 'over_budget' && member.plan.isStarved) continue
        // The version that it should change to is a higher head, which is lost.
        if (id === best?.id && isDisowned({ member, status }) && hasLostHigher) continue
        if (problem?.code === 'over_budget' && member.plan.options.maxDisk) await this.#clearChannels()
        if (NO_COPY.includes(problem?.code ?? '') && this.#archiving?.hasLostHead(name, following, member)) continue
        // Its own head may be the best, and be lost.
        const wanted =
          head && head.seq >= (best?.seq ?? 0) && !id ? head : best && { seq: best.seq, id: String(best.id) }
        const others = members.filter((other) => other !== member)
        const suppliers =
          wanted && NO_COPY.includes(problem?.code ?? '') && (await suppliersOf(name, wanted, others, this.#models))
        if (suppliers && suppliers.length === 0) continue
        found.push(
          `${member.name} has ${name}@${seq}, and the best is ${best?.seq} (lag ${lag}, ${suppliers}: ${problem?.message ?? 'no problem'})`,
        )
      }
    }
    return found
  }

  #writersOf(model: string): Member[] {
    return this.#members.filter(
      (member) => member.plan.role === 'writer' && !member.hasOtherRole && member.follows(model),
    )
  }

  #writerOf(model: string): Member | undefined {
    return this.#world.random.pick(this.#writersOf(model))
  }

  /** Under the policy as it stands, a writer's work is taken, and the round closes if it has its minimum. */
  async #closeRound(trainer: Trainer): Promise<void> {
    const { journal, truth } = this.#world
    const { name } = trainer.plan
    const writer = this.#writerOf(name)
    const model = writer?.node?.model(name)
    if (!writer || !model?.head) return
    const { policy: found } = await model.round()
    const policy = { ...DEFAULT_POLICY, ...policyFor(trainer.plan) }
    const isSet = isDeepStrictEqual(found, policy)
    journal.check(isSet || isDeepStrictEqual(found, DEFAULT_POLICY), 'convergent', `nobody set the policy of ${name}`)
    if (!isSet && !truth.hasContributions) return
    // Nobody has set one yet, and the default deadline is ten minutes.
    if (!isSet) await writer.call(`sets the policy of ${name}`, () => model.setPolicy(policy))
    if (!writer.plan.options.channel && !(await this.#users.contribute(writer, model, trainer)))
      journal.check(
        ['already_contributed', 'stale_base', 'over_budget'].includes(writer.lastError ?? ''),
        'convergent',
        `${writer.name} cannot contribute to ${name}: ${writer.lastError}`,
      )
    await this.#require(`a round of ${name} never closes`, async () => {
      const { contributions, writer: merger } = await model.round()
      if (contributions.length < policy.minimum) return []
      const { node, plan } = this.#members.find(({ peer }) => peer === merger) ?? writer
      // A stale contribution's base is one more copy, for which neither budget may have room.
      const isShort = node?.status().problems[0]?.code === 'over_budget'
      if (
        isShort &&
        !(await this.#clearChannels()) &&
        contributions.some(({ staleness }) => staleness) &&
        plan.options.maxDisk &&
        plan.options.maxMemory
      )
        return []
      return [`${merger} has ${contributions.length} contributions`]
    })
  }

  /** Once, and to all. A node whose own head is lost for good tells nobody of that head, so a writer must count past it. */
  async #publish(trainer: Trainer): Promise<void> {
    const { journal } = this.#world
    const { name } = trainer.plan
    const writer = this.#writerOf(name)
    if (!writer) return
    const lost = this.#members.flatMap(({ node }) => {
      const { head, problem } = node?.status().models[name] ?? {}
      return head && problem?.code === 'damaged' ? head.seq : []
    })
    const superseded = (): VersionRef | undefined => writer.node?.status().models[name]?.superseded[0]
    const winnerAt = async (seq: number): Promise<Version | undefined> =>
      (await writer.node?.model(name).log())?.find((version) => version.seq === seq)
    while (!journal.failure) {
      const before = superseded()
      const published = await this.#publishToAll(writer, trainer)
      if (published && published.seq <= Math.max(0, ...lost)) continue
      if (published) await this.#require('members differ after a last publish', () => this.#behind())
      const [loser, isMoved] = [superseded(), published || writer.lastError === 'head_moved']
      // A merge that was made at the same moment may win, if the writer says so. It then publishes again.
      if (isMoved && loser && loser.id !== before?.id && (await winnerAt(loser.seq))?.merge) continue
      journal.check(published, 'convergent', `${writer.name} cannot publish ${name} after the faults have stopped`)
      const isKept = published && (await winnerAt(published.seq))?.id === published.id
      return journal.check(isKept, 'convergent', `the last version of ${name} is ignored`)
    }
  }

  async #publishToAll(writer: Member, trainer: Trainer): Promise<Published | undefined> {
    const { journal, random } = this.#world
    const { name } = trainer.plan
    const owed = this.#owedBy(writer, name)
    const waiting = owed.length > 0 && (random.chance(0.25) ? { maxLag: random.int(0, 2) } : { wait: true })
    const publish = (more = {}): Promise<Published | undefined> =>
      this.#users.publish(writer, trainer, { files: WHOLE_FOLDER, ...waiting, ...more })
    let published = await publish()
    // The version that the archive names may live on somewhere, so only the operator can give it up.
    if (!published && writer.lastError === 'unreachable' && this.#archiving?.hasLostHead(name, this.#members, writer))
      published = await publish({ expect: 0 })
    if (!published && writer.lastError === 'over_budget' && (await this.#clearChannels())) published = await publish()
    if (
      !published &&
      writer.lastError === 'over_budget' &&
      this.#world.truth.hasContributions &&
      writer.plan.options.maxDisk
    ) {
      // An open round takes room for its work, its bases and its state, until it is merged.
      const isOpen = async (): Promise<string[]> =>
        (await writer.node?.model(trainer.plan.name).round())?.contributions.map(({ learner }) => learner) ?? []
      const isStuck = (await this.#world.until(isOpen, 30_000)).length > 0
      if (isStuck && (await this.#makeRoomToMerge(writer, trainer.plan))) return this.#publishToAll(writer, trainer)
      published = await publish()
    }
    if (!published && writer.lastError === 'unreachable' && this.#members.length === 1)
      published = await publish({ expect: 0 })
    const missed = owed.filter(({ peer }) => published?.acks.every((ack) => ack.peer !== peer))
    journal.check(missed.length === 0, 'no silent drop', `a wait has passed over ${missed.map(({ peer }) => peer)}`)
    return published
  }

  /** The operator's remedy, once, if the writer names it: a drawn budget has no part for a merge's state and stale bases. */
  async #makeRoomToMerge(writer: Member, { name, bytes }: ModelPlan): Promise<boolean> {
    const { options, hasFolder } = writer.plan
    const isNamed = ({ code, model, message }: Problem): boolean =>
      code === 'over_budget' && model === name && /^Merging.*--max-disk/.test(message)
    if (!hasFolder || this.#enlarged.has(writer) || !writer.node?.status().problems.some(isNamed)) return false
    this.#enlarged.add(writer)
    await writer.stop()
    options.maxDisk = (options.maxDisk ?? 0) + 4 * bytes
    await writer.start()
    await this.#require('members differ after a restart with more disk', () => this.#behind())
    return true
  }

  /** Those who serve the head and are linked to the writer, if only through others. None, if a wait may rightly fail. */
  #owedBy(writer: Member, model: string): Member[] {
    const statuses = new Map(this.#members.map((member) => [member, member.node?.status()]))
    // Also one that is not linked yet, since it may be by the time that the wait asks.
    for (const [{ plan }, status] of statuses) {
      const { peers = [], models = {} } = status ?? {}
      const mayLackRoom = plan.isStarved || (plan.options.maxDisk && this.#world.truth.promoted.size > 0)
      // One that has died with no goodbye is waited for while it seems to be there.
      const isMisled = peers.some(({ peer, online }) => online && !this.#members.some((each) => each.peer === peer))
      if (isMisled || mayLackRoom || (models[model]?.problem && models[model].problem.code !== 'not_found')) return []
    }
    const sees = (member: Member, other: Member): boolean | undefined =>
      statuses.get(member)?.peers.some(({ peer, connected }) => connected && peer === other.peer)
    const linked = new Set([writer])
    // A link that only one end has may be to the other's last run.
    for (const member of linked)
      for (const other of this.#members) if (sees(member, other) && sees(other, member)) linked.add(other)
    return [...linked].filter((member) => member !== writer && member.follows(model) && !member.plan.options.channel)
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
        await this.#users.publish(member, trainer, {}, { onTag: (tag) => truth.forbidden.add(tag) })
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
      await this.#require('members differ after two clients have published', () => this.#behind())
    }
  }

  /** A writer with an empty disk publishes at once, on the mesh's head. The newcomer then needs what it has signed. */
  async #passThrough(): Promise<void> {
    const { journal, random } = this.#world
    const trainer = random.pick(this.#users.trainers) as Trainer
    const { name } = trainer.plan
    const best = Math.max(...this.#members.map(({ node }) => node?.status().models[name]?.seq ?? 0))
    const writer = await this.#world.join(ephemeral(plainMember('writer')))
    const published = await this.#users.publish(writer, trainer, { files: WHOLE_FOLDER })
    const outcome = published?.seq ?? writer.lastError
    journal.check(
      published && published.seq > best,
      'convergent',
      `a new writer follows ${name}@${best} with ${outcome}`,
    )
    await this.#require('members differ after a new writer has published', () => this.#behind())
    writer.isGone = true
    await writer.stop()
  }

  /** Those that are ephemeral go by themselves, and the rest when a writer says so. None that runs is lost. */
  async #forgetTheGone(): Promise<void> {
    const { owner, members, random } = this.#world
    const listing = (isListed: (other: Member) => boolean, among: Member[]) => (): string[] =>
      this.#members.flatMap(({ name, node, peer: own }) => {
        const listed = new Set(
          node?.status().peers.flatMap(({ peer, online, absence }) => (online || absence ? peer : [])),
        )
        return among.flatMap((other) =>
          other.peer === own || listed.has(other.peer) === isListed(other)
            ? []
            : `${name} is wrong about ${other.name}`,
        )
      })
    const passing = members.filter(({ isGone, plan }) => isGone && plan.options.ephemeral)
    // Waiting for those that were killed takes minutes.
    const gone = random.chance(0.1) ? passing : passing.slice(-1)
    await this.#require(
      'an ephemeral member is remembered',
      listing(() => false, gone),
      'bounded',
    )
    const forgotten = await owner.call('forgets all that are offline', async () => owner.node?.forget({ offline: 0 }))
    const among = members.filter((member) =>
      member.isGone ? forgotten?.some(({ peer }) => peer === member.peer) : !member.revoked,
    )
    await this.#require(
      'the wrong members are forgotten',
      listing(({ isGone }) => !isGone, among),
    )
  }

  /** Often with the writers gone, so that it must get all that it needs from followers. */
  async #admitNewcomer(): Promise<void> {
    const { owner, random, timeline } = this.#world
    const followers = this.#members.filter(({ node, plan }) => node?.role !== 'writer' && !plan.isStarved)
    const hasChannel = this.#world.truth.promoted.size > 0
    const newcomer = this.#world.add(
      plainMember('reader', { options: { channel: hasChannel && random.chance(0.6) ? CHANNEL : undefined } }),
    )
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
    await this.#requireNewcomer()
    // It may have had to wait for a writer, if no follower had room for all the versions between two signed snapshots.
    if (stopped.length === 0 || Object.values(newcomer.node?.status().models ?? {}).every(({ problem }) => !problem))
      return
    for (const writer of stopped) writer.isGone = false
    await this.#bringBack()
    await this.#requireNewcomer()
  }

  /** A survey finds no member silent that is there, and does not show one as there that has lost its power. */
  async #loseOneInSilence(): Promise<void> {
    const { random, timeline, journal } = this.#world
    const asker = random.pick(this.#members) as Member
    const lost = random.pick(this.#members.filter((member) => member !== asker))
    const survey = async (): Promise<MemberStatus[]> => (await asker.node?.survey())?.peers ?? []
    await this.#require('a member is taken for silent', async () =>
      (await survey()).flatMap(({ peer, silentSince }) => (silentSince ? peer : [])),
    )
    if (!lost) return
    lost.crash('losePower')
    lost.isGone = true
    await timeline.sleep(1000)
    const shown = (await survey()).find(({ peer, online, silentSince }) => peer === lost.peer && online && !silentSince)
    journal.check(!shown, 'no silent drop', `${asker.name} shows ${lost.name} as there, though it has lost its power`)
  }

  async #requireNewcomer(): Promise<void> {
    await this.#require('a new node is behind', () => this.#behind())
    await this.#require("a new node's channel is not served", () =>
      this.#users.operator.offTarget(this.#members, this.#models),
    )
  }
}

/** A node on a channel owes the others its head. What it serves is checked apart. */
function ofHead({ plan }: Member, status: ModelStatus | undefined): ModelStatus | undefined {
  if (!status || !plan.options.channel) return status
  const { id, head, channels, problem } = status
  const isOffTarget = channels[CHANNEL] && channels[CHANNEL].id !== id
  const isOwn =
    problem?.code === 'not_found' || (isOffTarget && problem?.message.includes(channels[CHANNEL].id.slice(0, 12)))
  const isLost = problem?.code === 'damaged' && problem.message.includes('pieces of the head')
  if (isLost) return { ...status, id: null, seq: 0 }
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
    ...(memory.used === live ? [] : [`${name} counts ${memory.used - live} bytes of memory beside its weights`]),
    ...(isAnyOnDisk || machine.disk.scratchCount === 0 ? [] : [`${name} has a working file open`]),
    ...(disk.reserved === 0 ? [] : [`${name} has ${disk.reserved} bytes reserved`]),
    ...([...(transport?.unanswered.values() ?? [])].some((since) => (env?.now() ?? 0) - since > 1000)
      ? [`${name} has not answered a frame`]
      : []),
  ]
}
