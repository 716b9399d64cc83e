// What users do. Each new behaviour of the node belongs here.
import { withManifest } from '../../src/checkpoints/tree/manifest.js'
import type { WeightSyncError } from '../../src/errors.js'
import type { Published, PublishOptions, VersionSelector } from '../../src/node/api.js'
import type { HostedModel } from '../../src/node/daemon-api.js'
import { encodeCheckpoint } from '../../src/spfc.js'
import { watchAcks } from './acks.js'
import { Operator } from './fleet.js'
import { Lineages } from './lineages.js'
import type { Member } from './member.js'
import { policyFor } from './merges.js'
import { drawMember, type Plan, type Work } from './plan.js'
import { reviewRevocations } from './revocations.js'
import { stepFrom, Trainer } from './trainer.js'
import { askStaleness } from './training-lines.js'
import { SECOND_FILE, shortName, type Weights } from './truth.js'
import { uploadOf } from './uploads.js'
import { viewOf } from './view.js'
import type { World } from './world.js'

const MAX_MEMBERS = 8

type OnModel = (member: Member, model: HostedModel, trainer: Trainer) => Promise<unknown>

export class Users {
  readonly trainers: Trainer[]
  readonly operator: Operator
  /** Work that has begun goes no further. */
  isOver = false
  readonly #world: World
  readonly #plan: Plan
  readonly #lineages: Lineages

  readonly #kinds: Record<Work, () => Promise<unknown>> = {
    publish: () =>
      this.#on('writer', (member, _, trainer) =>
        this.publish(member, trainer, { ...this.#waiting(), ...this.#lineages.optionsFor(trainer) }),
      ),
    burst: () => this.#on('writer', (...where) => this.#burst(...where)),
    push: () => this.#on('writer', (...where) => this.#push(...where)),
    upload: () => this.#on('writer', (...where) => this.#upload(...where)),
    stopDuringWait: () => this.#on('writer', (...where) => this.#stopDuringWait(...where)),
    decideAndLeave: () => this.#on('writer', (...where) => this.#decideAndLeave(...where)),
    newLayout: () =>
      this.#on('writer', (member, _, trainer) => {
        trainer.changeLayout()
        return this.publish(member, trainer, this.#lineages.optionsFor(trainer, true))
      }),
    folder: () => this.#on('writer', (...where) => this.#publishFolder(...where)),
    rollback: () =>
      this.#on('writer', (member, model) => {
        const seq = this.#recent(model)
        return member.call(`rolls ${model.name} back to ${seq}`, async () => {
          const { truth } = this.#world
          if (truth.hasContributions) truth.noteLog(await model.log())
          return model.rollback(seq)
        })
      }),
    resume: () => this.#on('writer', (...where) => this.#resume(...where)),
    staleness: () => this.#on('any', (member, model) => this.#askStaleness(member, model)),
    pin: () =>
      this.#on('any', (member, model) => {
        const seq = this.#recent(model)
        return member.call(`pins ${model.name}@${seq}`, () => model.pin(seq, this.#world.random.oneOf('a', 'b')))
      }),
    lease: () => this.#on('any', (member, model) => this.#lease(member, model)),
    stuckReader: () => this.#on('any', (member, model) => this.#read(member, model)),
    client: () => this.#on('any', (member, model) => this.#attach(member, model)),
    gc: () =>
      this.#on('any', async (member) =>
        member.call('collects', async () => member.node?.gc({ target: this.#world.random.oneOf(undefined, 0) })),
      ),
    survey: () => this.#on('any', (member) => member.call('surveys', async () => member.node?.survey())),
    round: () => this.#rounds(),
    join: () => this.#join(),
    role: () => this.changeRole(),
    revoke: () => this.#revoke(),
    promote: () =>
      this.#on('writer', (member, model) => {
        const { random } = this.#world
        return this.operator.promote(member, model, random.oneOf(undefined, this.#recent(model)), random.chance(0.3))
      }),
    hold: () => this.#on('any', (member, model) => this.operator.hold(member, model, () => this.#holdOn(member))),
    delete: () => this.#on('writer', (member, model) => this.operator.delete(member, model)),
  }

  constructor(world: World, plan: Plan) {
    this.#world = world
    this.#plan = plan
    this.operator = new Operator(world)
    this.trainers = plan.models.map((model) => new Trainer(model, world.random.fork()))
    this.#lineages = new Lineages(world.random.fork(), world.journal)
  }

  /** It goes on beside whatever comes next. */
  begin(kind: Work): void {
    void this.#kinds[kind]()
  }

  async publish(
    member: Member,
    trainer: Trainer,
    options: PublishOptions = {},
    { weights = trainer.step(), onTag }: { weights?: Weights; onTag?(tag: string): void } = {},
  ): Promise<Published | undefined> {
    const { truth } = this.#world
    const { resumes } = options
    const tag = truth.willPublish(weights)
    if (resumes !== undefined) truth.resumed.set(tag, typeof resumes === 'object' ? resumes.seq : Number(resumes))
    const model = member.node?.model(trainer.plan.name)
    if (!model) return undefined
    onTag?.(tag)
    const checkAcks = watchAcks(this.#world, member, model.name, options)
    const published = await member.call(`publishes ${tag} to ${model.name}`, () =>
      model.publish(weights, { newLayout: true, ...options, metadata: trainer.metadata(tag) }),
    )
    if (!published) return undefined
    this.#lineages.note(published, weights)
    checkAcks(published)
    return published
  }

  async changeRole(member = this.#other()): Promise<void> {
    const { owner, random, truth } = this.#world
    const role = random.oneOf('reader', 'learner', 'writer')
    if (!member || !owner.node || member.plan.isStarved) return
    member.hasOtherRole = true
    this.operator.noteCutoff(member)
    if (role === 'writer') truth.writers.add(member.peer)
    await owner.call(`makes ${member.name} a ${role}`, async () => owner.node?.allow(member.peer, role))
  }

  async #on(role: 'writer' | 'learner' | 'any', work: OnModel, given?: Trainer): Promise<unknown> {
    const { members, random } = this.#world
    const trainer = given ?? (random.pick(this.trainers) as Trainer)
    const { name } = trainer.plan
    const roles = { writer: ['writer'], learner: ['learner', 'writer'], any: ['reader', 'learner', 'writer'] }[role]
    const member = random.pick(members.filter((each) => each.follows(name) && roles.includes(each.node?.role ?? '')))
    return member?.node && work(member, member.node.model(name), trainer)
  }

  #other(): Member | undefined {
    return this.#world.random.pick(
      this.#world.members.slice(1).filter(({ revoked, hasJoined }) => hasJoined && !revoked),
    )
  }

  #recent(model: HostedModel): number {
    return Math.max(1, (model.version?.seq ?? 0) - this.#world.random.int(0, 5))
  }

  #waiting(): PublishOptions {
    const { random } = this.#world
    return random.chance(0.4)
      ? { ...random.oneOf({ wait: true }, { wait: true }, { maxLag: random.int(0, 3) }), timeout: 8000 }
      : {}
  }

  /** A trainer goes back to a checkpoint, or starts over, and somebody then asks about the samples that it has queued. */
  async #resume(member: Member, model: HostedModel, trainer: Trainer): Promise<void> {
    const { random } = this.#world
    const saved = this.#lineages.any(model.name)
    const resumes = saved && random.chance(0.85) ? random.oneOf<VersionSelector>(saved.version, saved.version.seq) : 0
    const weights = saved && random.chance(0.5) ? saved.weights : undefined
    await this.publish(member, trainer, { ...this.#waiting(), resumes }, { weights })
    if (!this.isOver) await this.#kinds.staleness()
  }

  #askStaleness(member: Member, model: HostedModel): Promise<unknown> {
    const { truth, random } = this.#world
    const versions = [...truth.seen.values()].filter((version) => version.model === model.name)
    const asked = [1, 2, 3].flatMap(() => random.pick(versions.slice(-12)) ?? [])
    return Promise.all(asked.map((version) => askStaleness(this.#world, member, model, version)))
  }

  /** Patches on a version that may no longer be the head, and now and then with sums that are wrong. */
  async #upload(member: Member, model: HostedModel, trainer: Trainer): Promise<void> {
    const { random, truth, journal } = this.#world
    const base = this.#lineages.recent(model.name)
    if (!base) return
    const weights = stepFrom(base.weights, trainer.plan.density, random)
    const [tag, isWrong, since] = [truth.willPublish(weights), random.chance(0.15), base.version.id]
    if (isWrong) truth.refused.add(tag)
    const options = { ...this.#waiting(), since, metadata: trainer.metadata(tag) }
    const source = uploadOf(base.weights, weights, isWrong, random.fork())
    const checkAcks = watchAcks(this.#world, member, model.name, options)
    const published = await member.call(`uploads ${tag} on ${shortName(base.version)}`, () =>
      model.publishFrom(source, options).catch((error: WeightSyncError) => {
        const isBlamed = error.code === 'checksum_mismatch' && !isWrong && member.flipped.size === 0
        journal.check(!isBlamed, 'exact', `${member.name} refuses the right sums of ${tag}`)
        throw error
      }),
    )
    if (!published) return
    journal.check(!isWrong, 'exact', `${member.name} has taken the wrong sums of ${tag}`)
    this.#lineages.note(published, weights)
    checkAcks(published)
    if (random.chance(0.5) && !this.isOver) await this.#upload(member, model, trainer)
  }

  async #stopDuringWait(writer: Member, model: HostedModel, trainer: Trainer): Promise<void> {
    const { members, random, timeline } = this.#world
    const others = members.filter((each) => each !== writer && each.node && (each.plan.hasFolder || each.plan.sinks))
    const leaver = random.pick(others.filter(({ plan }) => plan.sinks)) ?? random.pick(others)
    if (!leaver) return
    leaver.sinkFault = random.oneOf(undefined, 'fails', 'hangs')
    if (leaver.plan.options.channel) void this.operator.promote(writer, model, undefined, true)
    else void this.publish(writer, trainer, { wait: true, timeout: 8000 })
    await timeline.sleep(random.scale(5, 3000))
    if (!this.isOver) await leaver.stop()
    leaver.sinkFault = undefined
    await timeline.sleep(random.scale(10, 2000))
    if (!this.isOver) await leaver.start()
  }

  /** A writer loses its role right after a decision. */
  async #decideAndLeave(member: Member, model: HostedModel, trainer: Trainer): Promise<void> {
    const { owner, random, timeline } = this.#world
    if (member === owner) return
    await random.oneOf(
      () => this.operator.promote(member, model, undefined),
      () => this.operator.delete(member, model),
      () => this.#setPolicy(member, model, trainer),
    )()
    await timeline.sleep(random.scale(1, 2000))
    if (!this.isOver && !member.revoked) await (random.chance(0.5) ? this.changeRole(member) : this.#revoke(member))
  }

  #setPolicy(member: Member, model: HostedModel, { plan }: Trainer): Promise<unknown> {
    return member.call(`sets the policy of ${model.name}`, () => model.setPolicy(policyFor(plan)))
  }

  /** Several clients of one writer at once, or one fast trainer. */
  async #burst(member: Member, _: HostedModel, trainer: Trainer): Promise<void> {
    const { random } = this.#world
    const isSmall = trainer.plan.bytes < 8192 && trainer.plan.metadataBytes === 0
    const pace = random.chance(0.3) ? { maxLag: random.int(1, 3), timeout: 8000 } : {}
    if (random.chance(0.6))
      await Promise.all(Array.from({ length: random.int(2, 7) }, () => this.publish(member, trainer)))
    else
      for (let left = isSmall && random.chance(0.1) ? 105 : random.int(3, 9); left > 0; left--)
        if (!(await this.publish(member, trainer, pace))) break
  }

  /** A folder with a config, and with a second file of weights that joins the model with no new layout asked for. */
  async #publishFolder(member: Member, model: HostedModel, trainer: Trainer): Promise<void> {
    const { random, truth } = this.#world
    const data = Float32Array.of(random.next())
    const weights: Weights = new Map([...trainer.step(), [SECOND_FILE, { dtype: 'F32', shape: [1], data }]])
    const tag = truth.willPublish(weights)
    const manifest = { files: { '': { path: 'adapter_model.safetensors' } }, whole: random.chance(0.5) }
    const files = withManifest(new Map([['config.json', Buffer.from(tag)]]), manifest)
    const options = { files, keepFiles: random.chance(0.5), metadata: { ...trainer.metadata(tag), config: tag } }
    await member.call(`publishes the folder ${tag} to ${model.name}`, () => model.publish(weights, options))
  }

  /** A sender that hears no ack sends the same bytes again, later. */
  async #push(sender: Member, { name }: HostedModel, trainer: Trainer): Promise<void> {
    const { members, random, truth, timeline, journal } = this.#world
    const receiver = random.pick(members.filter((each) => each !== sender && each.node?.addresses.length))
    const address = receiver?.node?.addresses[0]
    if (!receiver || !address) return
    const tensors = trainer.step()
    const tag = truth.willPublish(tensors)
    const payload = encodeCheckpoint({ model: name, tensors, metadata: { tag, keeps: 'files' } })
    const push = (): ReturnType<
      typeof sender.call<Awaited<ReturnType<NonNullable<Member['node']>['push']>> | undefined>
    > => sender.call(`pushes ${tag} to ${name} at ${receiver.name}`, async () => sender.node?.push(address, payload))
    const first = (await push())?.version
    // The pause is a call, so that the aftermath waits for the repeat. A sender that was killed in it is not waited for.
    const { node } = sender
    await sender.call('waits to push again', () => timeline.sleep(random.scale(10, 3000)))
    const second = random.chance(0.5) && !(this.isOver && sender.node !== node) ? (await push())?.version : undefined
    // A store that is short of room, or damaged, may have lost the record of the first.
    if (!first || !second || first.id === second.id || receiver.plan.options.maxDisk || receiver.flipped.size > 0)
      return
    const log = await receiver.node
      ?.model(name)
      .log({ limit: 1000 })
      .catch(() => [])
    journal.check(
      log?.filter(({ id }) => id === first.id || id === second.id).length !== 2,
      'exact',
      `the push of ${tag} has made two versions`,
    )
  }

  /** Resolves after a while, or when the faults stop. */
  #holdOn(member: Member): Promise<void> {
    const { random, timeline } = this.#world
    return new Promise((resolve) => {
      const close = (): void => void (member.open.delete(close) && resolve())
      member.open.add(close)
      timeline.at(timeline.now + random.scale(50, 12_000), close)
    })
  }

  async #lease(member: Member, model: HostedModel): Promise<void> {
    const { random, truth } = this.#world
    const seq = random.oneOf(undefined, this.#recent(model))
    await member.call(`leases ${model.name}@${seq ?? 'live'}`, async () => {
      const lease = await (random.chance(0.3) ? model.checkout(seq) : model.open(seq))
      const check = (promise?: 'whole versions'): Promise<void> =>
        ('tensors' in lease ? Promise.resolve(lease) : viewOf(lease)).then(
          (view) => truth.check(member, view, promise),
          (error: unknown) => {
            lease.release()
            throw error
          },
        )
      await check()
      const { config } = lease.version.metadata
      const files = await lease.files().catch(() => undefined)
      const isItsOwn = !config || !files || Buffer.from(config).equals(files.get('config.json') ?? new Uint8Array())
      this.#world.journal.check(isItsOwn, 'exact', `${member.name} has another config for ${shortName(lease.version)}`)
      await this.#holdOn(member)
      await check('whole versions')
      lease.release()
    })
  }

  #read(member: Member, model: HostedModel): Promise<void> {
    return member.call(`reads ${model.name} for long`, () =>
      model.readSource(async (live) => {
        await this.#holdOn(member)
        this.#world.truth.check(member, await viewOf(live), 'whole versions')
      }),
    )
  }

  /** A client that never loads another version. While it is attached, the node must not count as ready past it. */
  async #attach(member: Member, model: HostedModel): Promise<void> {
    const { version } = model
    const { node } = member
    if (!version) return
    const client = model.attach()
    client.holds(version)
    member.clientsAt.add(version.id)
    await member.call(`serves a client of ${model.name}`, () => this.#holdOn(member))
    const { ready, id } = node?.status().models[model.name] ?? {}
    this.#world.journal.check(
      !ready || id === version.id,
      'exact',
      `${member.name} is ready, though its client is behind`,
    )
    client.close()
  }

  /** Several of one model in a row, so that each may start from what the one before left. */
  async #rounds(): Promise<void> {
    const { random, timeline } = this.#world
    const trainer = random.pick(this.trainers) as Trainer
    if (random.chance(0.9)) await this.#on('writer', (...where) => this.#setPolicy(...where), trainer)
    for (let left = random.oneOf(1, 4); left > 0 && !this.isOver; left--) {
      await Promise.all([1, 2, 3].map(() => this.#on('learner', (...where) => this.contribute(...where), trainer)))
      await timeline.sleep(random.scale(10, 500))
    }
  }

  contribute(member: Member, model: HostedModel, trainer: Trainer): Promise<unknown> {
    const { random, truth } = this.#world
    return member.call(`contributes to ${model.name}`, async () => {
      const { tensors, version } = await model.draft()
      const weights = stepFrom(tensors as Weights, trainer.plan.density, random)
      const buffers = trainer.plan.bytes % 3 === 0 ? ['bias'] : []
      const samples = truth.willContribute(member.peer, { base: tensors as Weights, weights, from: version, buffers })
      return model.contribute(weights, {
        base: version,
        buffers,
        samples,
        metrics: { samples },
        wait: !this.isOver && random.chance(0.5),
        timeout: this.isOver ? undefined : 10_000,
      })
    })
  }

  async #join(): Promise<void> {
    const { members, owner, random } = this.#world
    const { models } = this.#plan
    if (owner.node && members.filter(({ isGone }) => !isGone).length < MAX_MEMBERS)
      await this.#world.join({ ...drawMember(random, models), seeds: this.#lineages.seedsFor(models) })
  }

  /** The revoked node goes on running, and publishing if it can. */
  async #revoke(member = this.#other()): Promise<void> {
    const { owner, members } = this.#world
    if (!member || !owner.node || members.filter(({ revoked }) => revoked).length >= 2) return
    member.revoked = 'perhaps'
    this.operator.noteCutoff(member)
    const isDone = await owner.call(`revokes ${member.name}`, async () =>
      owner.node?.revoke(member.peer).then(() => true),
    )
    if (isDone) member.revoked = 'sure'
    reviewRevocations(this.#world)
  }
}
