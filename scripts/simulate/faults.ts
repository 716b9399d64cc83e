// What goes wrong. Each fault ends by itself, or when `end` is called.
import { KILL } from './machine/disk.js'
import type { Member } from './member.js'
import type { Fault } from './plan.js'
import { reviewRevocations } from './revocations.js'
import type { World } from './world.js'

const HOUR = 3_600_000
const KEY_FILES = ['format', 'key', 'membership', 'rules']

export class Faults {
  readonly #world: World
  readonly #afterRestore: () => void
  readonly #undos = new Set<() => void>()

  readonly #kinds: Record<Fault, (member: Member) => unknown> = {
    loss: () => this.#set('the network', this.#world.network, 'loss', this.#world.random.scale(0.01, 0.3), 0),
    delay: () => this.#set('the network', this.#world.network, 'jitterMs', this.#world.random.scale(20, 3000), 1),
    partition: () => this.#partition(),
    crash: (member) => this.#crash(member),
    absence: (member) => this.#stayAway(member),
    readErrors: (member) => {
      member.hasHadErrors = true
      this.#set(`${member.name}'s errors`, member.machine.errors, 'read', this.#world.random.scale(0.05, 1), 0)
    },
    writeErrors: ({ name, machine }) =>
      this.#set(`${name}'s errors`, machine.errors, 'write', this.#world.random.scale(0.01, 0.5), 0),
    fullDisk: (member) => this.#fillDisk(member),
    flippedBits: (member) => this.#flipBit(member),
    sinks: (member) =>
      this.#set(`${member.name}'s sinks`, member, 'sinkFault', this.#world.random.oneOf('fails', 'hangs'), undefined),
    clocks: (member) => this.#jump(member),
    restore: (member) => this.#restore(this.#world.random.oneOf(member, this.#world.owner)),
  }

  /** `afterRestore` is called as soon as a restored owner is running. */
  constructor(world: World, afterRestore: () => void) {
    this.#world = world
    this.#afterRestore = afterRestore
  }

  begin(kind: Fault): void {
    const member = this.#world.random.pick(this.#world.members.filter(({ isGone }) => !isGone)) as Member
    void this.#kinds[kind](member)
  }

  /** Clocks stay as wrong as they are, and flipped bits stay flipped. */
  end(): void {
    this.#world.journal.note('the faults stop')
    for (const undo of [...this.#undos]) undo()
  }

  backUp(member: Member): void {
    if (member.hasJoined && member.plan.hasFolder) member.backup = member.machine.disk.image(KILL)
  }

  #forAWhile(mostMs: number, undo: () => void): void {
    const { timeline, random } = this.#world
    const once = (): void => void (this.#undos.delete(once) && undo())
    this.#undos.add(once)
    timeline.at(timeline.now + random.scale(100, mostMs), once)
  }

  #set<T, K extends keyof T & string>(whose: string, target: T, key: K, value: T[K], usual: T[K]): void {
    const { journal } = this.#world
    journal.note(`${whose}: ${key} is ${typeof value === 'number' ? value.toPrecision(2) : value}`)
    target[key] = value
    this.#forAWhile(10_000, () => {
      journal.note(`${whose}: ${key} is as usual`)
      target[key] = usual
    })
  }

  #partition(): void {
    const { members, random, network, journal } = this.#world
    const side = members.filter(() => random.chance(0.4))
    const isOneWay = random.chance(0.4)
    journal.note(`${side.map(({ name }) => name).join(' ')} cannot ${isOneWay ? 'be heard' : 'hear or be heard'}`)
    for (const { machine: inside } of side) {
      for (const { machine: outside } of members.filter((member) => !side.includes(member))) {
        network.cut(inside.port, outside.port)
        if (!isOneWay) network.cut(outside.port, inside.port)
      }
    }
    this.#forAWhile(60_000, () => {
      journal.note('the partitions heal')
      network.mend()
    })
  }

  /** At once, or at one of the next operations on its disk, which is where a crash does harm. */
  #crash(member: Member): void {
    const { random, timeline } = this.#world
    const { machine } = member
    const { disk, process } = machine
    let left = random.int(0, 24)
    const crash = (): void => {
      disk.after = () => {}
      if (!process || machine.process !== process) return
      member.crash(random.oneOf('kill', 'losePower', 'losePower'))
      if (random.chance(0.3)) this.#jump(member)
      this.#forAWhile(5000, () => void member.start())
    }
    if (left < 6) crash()
    else
      disk.after = () =>
        void (left-- === 6 && timeline.at(timeline.now + random.oneOf(0, random.scale(0.01, 5)), crash))
    this.#undos.add(() => {
      left = -1
    })
  }

  async #stayAway(member: Member): Promise<void> {
    await member.stop()
    this.#forAWhile(300_000, () => void member.start())
  }

  #fillDisk(member: Member): void {
    const { machine } = member
    member.hasHadErrors = true
    machine.disk.capacity = machine.disk.used + Math.floor(this.#world.random.scale(1, 400_000))
    member.note(`has ${machine.disk.capacity - machine.disk.used} bytes left on its disk`)
    this.#forAWhile(20_000, () => {
      member.note('has room on its disk again')
      machine.disk.capacity = Infinity
    })
  }

  /** One in each file at most: a sealed file that has lost both its copies needs a backup. */
  #flipBit(member: Member): void {
    const { random } = this.#world
    const files = [...member.machine.disk.image(KILL)].filter(([path, data]) => data && !member.flipped.has(path))
    const [path] = random.pick(files) ?? []
    if (!path) return
    member.note(`has a bit flipped in ${path.slice(0, 48)}`)
    member.flipped.add(path)
    const place = random.next()
    member.machine.disk.flipBit(path, place)
    member.machine.disk.flipScratchBits(place)
  }

  #jump(member: Member): void {
    const { random } = this.#world
    member.machine.skew += random.oneOf(-1, -1, 1) * random.scale(1000, 1000 * HOUR)
    member.note(`has its clock ${(member.machine.skew / HOUR).toFixed(3)} hours off`)
  }

  #restore(member: Member): void {
    const { backup } = member
    if (!backup) {
      this.backUp(member)
      return
    }
    member.crash('kill')
    member.note('is restored from a backup')
    // The owner's may be of only the files that docs/security.md lists.
    const isOfKey = member === this.#world.owner && this.#world.random.chance(0.4)
    member.machine.replaceDisk(new Map([...backup].filter(([path]) => !isOfKey || KEY_FILES.includes(path))))
    member.acked.clear()
    member.heldAt.clear()
    member.restores++
    reviewRevocations(this.#world)
    this.#forAWhile(2000, () => void member.start().then(() => member === this.#world.owner && this.#afterRestore()))
  }
}
