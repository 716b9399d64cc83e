// Large meshes with no faults and 20 ms links, and what a waited step costs in them.
import { Noticeboard } from '../../src/node/members/noticeboard.js'
import { keyOf } from '../../src/node/members/notices.js'
import type { Member } from './member.js'
import { type MemberPlan, plainMember } from './plan.js'
import { stepFrom, Trainer } from './trainer.js'
import { World } from './world.js'

const MODEL = { name: 'm', bytes: 64 * 1024, density: 0.04, metadataBytes: 0 }
const WINDOW_MS = 5000
const JOINING_AT_ONCE = 50

type Kept = Parameters<Noticeboard['keep']>[0]

/**
 * Each member fetches every other's card, which takes hours for a thousand. So during `work` no notice is offered, and
 * `handOut` puts the newest of each straight on the noticeboards. The members still choose their own neighbours.
 */
async function withNoticesByHand(work: (handOut: (toFirst?: number) => void) => Promise<void>): Promise<void> {
  const { keep, changedSince } = Noticeboard.prototype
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
  await work((toFirst) => {
    for (const board of [...boards].slice(0, toFirst))
      for (const [key, notice] of newest)
        if (board.get(key)?.record.counter !== notice.counter) keep.call(board, notice)
  }).finally(() => Object.assign(Noticeboard.prototype, { keep, changedSince }))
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
  /** The bytes that a version adds to what each member sends, beyond one delta, in rising order. */
  added: number[]
  /** The same on average by kind of message, with the delta. */
  byKind: Record<string, number>
  stepMs: number
  /** From the last follower's switch to the end of the wait. */
  tailMs: number
}

/** Without `byHand` the members learn of each other as they really do. */
export function costOfVersion(size: number, byHand: boolean): Promise<VersionCost> {
  const crowd = new Crowd()
  const { timeline, members } = crowd.world
  const form = async (handOut = (): void => {}): Promise<void> => {
    await crowd.step(await crowd.join('writer', { hasFolder: false }))
    while (members.length < size) {
      await crowd.joinMany(size - members.length, { hasFolder: false })
      handOut()
      await timeline.sleep(1200)
    }
    // Until the neighbours have settled, and each has reported that.
    for (let waited = 0; waited < 10_000 + 30 * size; waited += WINDOW_MS) {
      await timeline.sleep(WINDOW_MS)
      handOut()
    }
  }
  return crowd.run(async () => {
    await (byHand ? withNoticesByHand(form) : form())
    const added = members.map(() => 0)
    const byKind: Record<string, number> = {}
    let [weight, switchedAt] = [0, 0]
    for (const [index, { machine, node }] of members.entries()) {
      const count = (kind: string, bytes: number): void => {
        added[index] += weight * bytes
        byKind[kind] = (byKind[kind] ?? 0) + (weight * bytes) / size
      }
      Object.assign(machine.process?.transport ?? {}, { count })
      node?.addEventListener('version', () => {
        switchedAt = timeline.now
      })
    }
    // Neighbours compare every 4 s, so two such spans with a version are set against two without.
    weight = -1
    await timeline.sleep(8000)
    weight = 1
    const { ms, bytes, acks } = await crowd.step(members[0])
    const tailMs = timeline.now - switchedAt
    await timeline.sleep(8000 - ms)
    const beyond = added.map((sent) => sent - bytes).sort((a, b) => a - b)
    return { acks, deltaBytes: bytes, added: beyond, byKind, stepMs: ms, tailMs }
  })
}

/** The mean of ten waited steps in a row, from a writer through a hub to a follower, before and after others come and go. */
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
    const steps = async (writer: Member): Promise<number> => {
      await timeline.sleep(10_000)
      await crowd.step(writer)
      const began = timeline.now
      for (let step = 0; step < 10; step++) await crowd.step(writer)
      return (timeline.now - began) / 10
    }
    await crowd.join('writer')
    const writer = await crowd.join('writer', { listens: false })
    await crowd.join('reader', { listens: false })
    const beforeMs = await steps(writer)
    const onceKnown = async (handOut: (toFirst: number) => void): Promise<void> => {
      // The three report meanwhile, and so are the first whose noticeboards are seen.
      await timeline.sleep(6000)
      await comeAndGo(handOut)
    }
    await (byHand ? withNoticesByHand(onceKnown) : comeAndGo())
    return { beforeMs, afterMs: await steps(writer) }
  })
}
