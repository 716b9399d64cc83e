// Large meshes with no faults and 20 ms links, and what a waited step costs in them.
import { Noticeboard } from '../../src/node/members/noticeboard.js'
import { keyOf } from '../../src/node/members/notices.js'
import { Presence } from '../../src/node/mesh/presence.js'
import type { Member } from './member.js'
import { type MemberPlan, plainMember } from './plan.js'
import { stepFrom, Trainer } from './trainer.js'
import { World } from './world.js'

const MODEL = { name: 'm', bytes: 64 * 1024, density: 0.04, metadataBytes: 0 }
const WINDOW_MS = 4000
const JOINING_AT_ONCE = 100
/** A larger mesh is not run twice, so its figures include what it sends when idle. */
const MOST_COMPARED = 300

type Kept = Parameters<Noticeboard['keep']>[0]

/**
 * Each member fetches every other's card, which takes hours for a thousand. So during `work` no notice is offered, and
 * `handOut` puts the newest of each straight on the noticeboards. The members still choose their own neighbours.
 */
async function withNoticesByHand(work: (handOut: (toFirst?: number) => void) => Promise<void>): Promise<void> {
  const { keep, changedSince } = Noticeboard.prototype
  const { changed } = Presence.prototype
  const boards = new Set<Noticeboard>()
  const newest = new Map<string, Kept>()
  Noticeboard.prototype.keep = function (notice, arrival) {
    boards.add(this)
    if (notice.counter > (newest.get(keyOf(notice))?.counter ?? -1)) newest.set(keyOf(notice), notice)
    return keep.call(this, notice, arrival)
  }
  Noticeboard.prototype.changedSince = function () {
    return changedSince.call(this, Infinity)
  }
  Presence.prototype.changed = () => {}
  await work((toFirst) => {
    for (const board of [...boards].slice(0, toFirst))
      for (const [key, notice] of newest)
        if (board.get(key)?.record.counter !== notice.counter) keep.call(board, notice)
  }).finally(() => {
    Object.assign(Noticeboard.prototype, { keep, changedSince })
    Object.assign(Presence.prototype, { changed })
  })
}

class Crowd {
  readonly world = new World(1)
  #weights = new Trainer(MODEL, this.world.random).step()

  join(role: MemberPlan['role'], changes: Partial<MemberPlan> = {}): Promise<Member> {
    return this.world.join(plainMember(role, { latencyMs: 10, ...changes }))
  }

  joinMany(count: number, changes: Partial<MemberPlan> = {}): Promise<Member[]> {
    return Promise.all(Array.from({ length: Math.min(count, JOINING_AT_ONCE) }, () => this.join('reader', changes)))
  }

  async step({ node }: Member): Promise<{ ms: number; bytes: number; acks: number }> {
    const { timeline, truth, random } = this.world
    const began = timeline.now
    this.#weights = stepFrom(this.#weights, MODEL.density, random)
    const metadata = { tag: truth.willPublish(this.#weights) }
    const { bytes = 0, acks = [] } =
      (await node?.model(MODEL.name).publish(this.#weights, { wait: true, metadata })) ?? {}
    return { ms: timeline.now - began, bytes, acks: acks.length }
  }

  /** The mean of ten waited steps in a row. */
  async steps(writer: Member): Promise<number> {
    const { timeline } = this.world
    await timeline.sleep(10_000)
    await this.step(writer)
    const began = timeline.now
    for (let step = 0; step < 10; step++) await this.step(writer)
    return (timeline.now - began) / 10
  }

  /** A hub, a writer and a follower. Gives the writer. */
  async formLine(): Promise<Member> {
    await this.join('writer')
    const writer = await this.join('writer', { listens: false })
    await this.join('reader', { listens: false })
    return writer
  }

  async run<T>(story: () => Promise<T>): Promise<T> {
    let result: T | undefined
    await this.world.run(async () => {
      result = await story()
    })
    if (this.world.journal.failure) throw new Error(this.world.journal.failure.message)
    return result as T
  }
}

export interface VersionCost {
  acks: number
  deltaBytes: number
  /** For each member, the publisher first: the bytes that it sends in the window, by kind of message. */
  sent: Record<string, number>[]
  neighbours: number[]
  stepMs: number
  /** From the last follower's switch to the end of the wait. */
  tailMs: number
}

export const totalOf = (sent: Record<string, number>): number =>
  Object.values(sent).reduce((sum, bytes) => sum + bytes, 0)

/** What a version adds: the same seeded run, less one in which nothing is published. */
export async function costOfVersion(size: number, byHand: boolean): Promise<VersionCost> {
  const cost = await watch(size, byHand, true)
  if (size > MOST_COMPARED) return cost
  const idle = await watch(size, byHand, false)
  for (const [index, sent] of cost.sent.entries())
    for (const [kind, bytes] of Object.entries(idle.sent[index])) sent[kind] = (sent[kind] ?? 0) - bytes
  return cost
}

/** Without `byHand` the members learn of each other as they really do. */
function watch(size: number, byHand: boolean, publishes: boolean): Promise<VersionCost> {
  const crowd = new Crowd()
  const { timeline, members } = crowd.world
  const form = async (handOut = (): void => {}): Promise<void> => {
    const writer = await crowd.join('writer', { hasFolder: false })
    while (members.length < size) {
      await crowd.joinMany(size - members.length, { hasFolder: false })
      handOut()
      await timeline.sleep(1200)
    }
    // Until the neighbours have settled, and each member has reported again.
    for (let waited = 0; waited < (byHand ? 6000 : 10_000 + 30 * size); waited += 2000) {
      await timeline.sleep(2000)
      handOut()
    }
    await crowd.step(writer)
    await timeline.sleep(1500)
    handOut()
  }
  return crowd.run(async () => {
    await (byHand ? withNoticesByHand(form) : form())
    let switchedAt = 0
    const sent = members.map(({ machine, node }) => {
      const byKind: Record<string, number> = {}
      const count = (kind: string, bytes: number): void => {
        byKind[kind] = (byKind[kind] ?? 0) + bytes
      }
      Object.assign(machine.process?.transport ?? {}, { count })
      node?.addEventListener('version', () => {
        switchedAt = timeline.now
      })
      return byKind
    })
    const { ms, bytes, acks } = publishes ? await crowd.step(members[0]) : { ms: 0, bytes: 0, acks: 0 }
    const tailMs = timeline.now - switchedAt
    await timeline.sleep(WINDOW_MS - ms)
    const neighbours = members.map(({ machine }) => machine.process?.transport.sockets.size ?? 0)
    return { acks, deltaBytes: bytes, sent, neighbours, stepMs: ms, tailMs }
  })
}

/** From a writer through a hub to a follower, before and after others come and go. */
export function stepsAroundLeavers(count: number, byHand: boolean): Promise<{ beforeMs: number; afterMs: number }> {
  const crowd = new Crowd()
  const { timeline } = crowd.world
  const comeAndGo = async (handOut = (_: number): void => {}): Promise<void> => {
    for (let left = count; left > 0; left -= JOINING_AT_ONCE) {
      const leavers = await crowd.joinMany(left)
      await Promise.all(leavers.map((member) => member.stop()))
      handOut(3)
    }
  }
  return crowd.run(async () => {
    const writer = await crowd.formLine()
    const beforeMs = await crowd.steps(writer)
    const onceKnown = async (handOut: (toFirst: number) => void): Promise<void> => {
      // The three report meanwhile, and so are the first whose noticeboards are seen.
      await timeline.sleep(6000)
      await comeAndGo(handOut)
    }
    await (byHand ? withNoticesByHand(onceKnown) : comeAndGo())
    return { beforeMs, afterMs: await crowd.steps(writer) }
  })
}

export interface Footprint {
  /** Of the hub, the writer and the follower. */
  listed: number[]
  notices: number[]
  memory: number[]
  disk: number[]
  stepMs: number
}

/** What three members keep, before and after ephemeral ones have come, five at a time, and gone. One in ten is killed. */
export function footprintAroundPassers(count: number): Promise<{ before: Footprint; after: Footprint }> {
  const crowd = new Crowd()
  const { timeline, members } = crowd.world
  const { forgetAbsent } = Noticeboard.prototype
  const boards = new Set<Noticeboard>()
  Noticeboard.prototype.forgetAbsent = function () {
    if (boards.size < 3) boards.add(this)
    forgetAbsent.call(this)
  }
  const footprint = (): Omit<Footprint, 'stepMs'> => {
    const stayers = members.slice(0, 3)
    const statuses = stayers.flatMap(({ node }) => node?.status() ?? [])
    return {
      listed: statuses.map(({ peers }) => peers.length),
      notices: [...boards].map((board) => board.changedSince(0).changed.length),
      memory: statuses.map(({ memory }) => memory.used),
      disk: stayers.map(({ machine }) => machine.disk.used),
    }
  }
  const story = async (): Promise<{ before: Footprint; after: Footprint }> => {
    const writer = await crowd.formLine()
    const stepMs = await crowd.steps(writer)
    await timeline.sleep(10_000)
    const before = { ...footprint(), stepMs }
    for (let gone = 0; gone < count; gone += 5) {
      const passers = await crowd.joinMany(Math.min(5, count - gone), {
        hasFolder: false,
        options: { ephemeral: true },
      })
      await timeline.sleep(1000)
      await Promise.all(passers.map((each, index) => ((gone + index) % 10 === 0 ? each.crash('kill') : each.stop())))
      await timeline.sleep(10_000)
    }
    await timeline.sleep(320_000)
    return { before, after: { ...footprint(), stepMs: await crowd.steps(writer) } }
  }
  return crowd.run(story).finally(() => Object.assign(Noticeboard.prototype, { forgetAbsent }))
}
