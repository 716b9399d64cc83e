// A world's archive: what goes wrong with it, and what it must hold once every member is gone.
import { beats, type VersionRef } from '../../src/history/records/model-records.js'
import type { NodeStatus } from '../../src/node/api.js'
import { slotOf } from '../../src/node/archive/objects.js'
import { CHANNEL } from './fleet.js'
import type { BucketObject, SimulatedBucket } from './machine/bucket.js'
import type { Random } from './machine/random.js'
import type { Member } from './member.js'
import { plainMember } from './plan.js'
import { rulesOf } from './revocations.js'
import type { World } from './world.js'

const RESTORE_MS = 60_000

export class Archiving {
  readonly #world: World
  readonly #bucket: SimulatedBucket
  readonly #random: Random
  readonly #undos = new Set<() => void>()
  #backup: Map<string, BucketObject> | undefined
  /** What writers that have the archive held, which their clean stops must leave in it. */
  readonly #owed: { model: string; head: VersionRef; promoted?: VersionRef }[] = []
  #ticket: string | undefined

  constructor(world: World, random: Random) {
    this.#world = world
    this.#random = random
    this.#bucket = world.addBucket(() => world.members.length === 0 || random.chance(0.8))
    this.#bucket.latencyMs = random.scale(1, 300)
  }

  begin(): void {
    const [bucket, random] = [this.#bucket, this.#random]
    const { name } = random.pick(this.#world.members) as Member
    random.oneOf(
      () => this.#set('outage', random.oneOf('fails', 'hangs'), undefined),
      () => this.#set('throttling', random.scale(0.05, 1), 0),
      () => this.#set('isFull', true, false),
      () => {
        bucket.refused.add(name)
        this.#forAWhile(`refuses the keys of ${name}`, () => bucket.refused.delete(name))
      },
      () => this.#harm(random.chance(0.5)),
      () => this.#windBack(),
      () => this.#killInMidCopy(),
    )()
  }

  /** What is missing or damaged stays so. */
  end(): void {
    for (const undo of [...this.#undos]) undo()
    this.#bucket.afterPut = () => {}
  }

  /** Those that have yet to look at a head which only the archive has. */
  unaware(model: string, holders: readonly Member[]): string[] {
    const { listedAt, changedAt } = this.#bucket
    if (!this.#isAhead(model, holders)) return []
    const late = holders.filter(({ name, plan }) => plan.hasArchive && (listedAt.get(name) ?? 0) < changedAt)
    return late.map(({ name }) => `${name} has not looked at the archive`)
  }

  /** Whether the only copy of the best version is in the archive, which has lost part of it, and the node says so. */
  hasLostHead(model: string, holders: readonly Member[], member: Member): boolean {
    const code = member.node?.status().archive?.problem?.code ?? ''
    return this.#world.truth.isArchiveHarmed && ['gone', 'damaged'].includes(code) && this.#isAhead(model, holders)
  }

  /** Call it while the writers still run. The operator deletes what is damaged, as the nodes advise. */
  async noteOwed(members: readonly Member[]): Promise<void> {
    const { objects } = this.#bucket
    for (const [key, { isDamaged }] of objects) if (isDamaged) objects.delete(key)
    this.#ticket = await this.#world.owner.node?.invite({ expires: 'never' })
    for (const { node, plan } of members) {
      if (node?.role !== 'writer' || !plan.hasArchive) continue
      for (const [model, { head, channels, problem }] of Object.entries(node.status().models)) {
        const entry = (await node.model(model).log({ limit: 1000 })).find(({ id }) => id === channels[CHANNEL]?.id)
        const opened =
          entry?.retained &&
          (await node
            .model(model)
            .open(entry)
            .catch(() => undefined))
        const isWhole = opened && (await opened.files().then(Boolean, () => false))
        if (opened) opened.release()
        if (head && !problem) this.#owed.push({ model, head, promoted: isWhole ? entry : undefined })
      }
    }
  }

  noteCleared(model: string): void {
    for (const owed of this.#owed) if (owed.model === model) owed.promoted = undefined
  }

  /** Call it once all have stopped. New members then have only their ticket and the archive. */
  async checkRestore(): Promise<void> {
    const { journal, members, owner } = this.#world
    for (const { model, counter } of rulesOf(owner).filter(({ type }) => type === 'deletion')) {
      const afterOf = (key: string): number => Number(key.split(`/models/${slotOf(model)}/`)[1]?.split('/')[0])
      const left = [...this.#bucket.objects.keys()].filter((key) => afterOf(key) < counter)
      journal.check(left.length === 0, 'bounded', `the archive keeps ${left[0]} of the deleted ${model}`)
    }
    for (const member of members) member.isGone = true
    const heirs = [undefined, CHANNEL].map((channel) =>
      Object.assign(this.#world.add(plainMember('reader', { options: { channel }, hasArchive: true })), {
        ticket: this.#ticket,
      }),
    )
    await Promise.all(heirs.map((heir) => heir.start()))
    const lacking = (): string[] => {
      const [plain, onChannel] = heirs.map(({ node }): NodeStatus['models'] => node?.status().models ?? {})
      return this.#owed.flatMap(({ model, head, promoted }) => {
        const { id, seq = 0, ready, problem } = plain[model] ?? {}
        if (!id || !ready || beats(head, { seq, id })) return `${model}@${head.seq} (${problem?.message})`
        const served = onChannel[model]
        return promoted && served?.id !== promoted.id ? `the channel of ${model} (${served?.problem?.message})` : []
      })
    }
    const found = await this.#world.until(lacking, RESTORE_MS)
    journal.check(found.length === 0, 'durable', `the archive does not restore ${found.join('; ')}`)
    await Promise.all(heirs.map((heir) => heir.stop()))
  }

  #isAhead(model: string, holders: readonly Member[]): boolean {
    const heads = holders.map(({ node }) => node?.status().models[model]?.head)
    return [...this.#bucket.objects.keys()].some((key) => {
      const [, seq, id] = key.split(`/index/head-${slotOf(model)}-`)[1]?.split('-') ?? []
      return id !== undefined && heads.every((head) => beats({ seq: Number(seq), id }, head))
    })
  }

  #forAWhile(what: string, undo: () => void): void {
    const { timeline, journal } = this.#world
    journal.note(`the archive ${what}`)
    const once = (): void => void (this.#undos.delete(once) && undo())
    this.#undos.add(once)
    timeline.at(timeline.now + this.#random.scale(100, 60_000), once)
  }

  #set<K extends 'outage' | 'throttling' | 'isFull'>(
    key: K,
    value: SimulatedBucket[K],
    usual: SimulatedBucket[K],
  ): void {
    this.#bucket[key] = value
    this.#forAWhile(`has ${key} ${value}`, () => {
      this.#bucket[key] = usual
    })
  }

  #harm(isRemoved: boolean): void {
    const { objects } = this.#bucket
    const [key, object] = this.#random.pick([...objects]) ?? []
    if (!key || !object) return
    this.#world.journal.note(`the archive ${isRemoved ? 'loses' : 'damages'} ${key.split('/').slice(-2).join('/')}`)
    this.#world.truth.isArchiveHarmed = true
    const at = this.#random.int(0, object.bytes.length - 1)
    if (isRemoved) objects.delete(key)
    else
      objects.set(key, {
        ...object,
        bytes: object.bytes.map((byte, index) => byte ^ Number(index === at)),
        isDamaged: true,
      })
  }

  #windBack(): void {
    const [bucket, backup] = [this.#bucket, this.#backup]
    this.#backup = new Map(bucket.objects)
    if (!backup) return
    this.#world.journal.note('the archive is wound back')
    this.#world.truth.isArchiveHarmed = true
    Object.assign(bucket, { objects: backup, changedAt: this.#world.timeline.now })
  }

  #killInMidCopy(): void {
    const { members, timeline } = this.#world
    let left = this.#random.int(0, 6)
    this.#bucket.afterPut = (name) => {
      const writer = members.find((member) => member.name === name)
      if (left-- !== 0 || !writer?.node) return
      timeline.at(timeline.now, () => {
        if (!writer.node) return
        writer.crash('kill')
        this.#forAWhile(`is left in mid-copy by ${name}`, () => void writer.start())
      })
    }
  }
}

/** What writers that run have yet to copy. */
export function uncopiedBy(members: readonly Member[]): string[] {
  return members.flatMap(({ name, node }) => {
    const { archive, models = {}, role } = node?.status() ?? {}
    if (role !== 'writer' || !archive) return []
    const lagging = Object.entries(archive.models).filter(([model, { lag }]) => lag > 0 && !models[model]?.problem)
    return lagging.map(([model]) => `${name} has yet to copy ${model} (${archive.problem?.message})`)
  })
}
