// The processes and folders of one measurement, and how systems take turns on them. Needs Linux, for /proc.
import { execFileSync } from 'node:child_process'
import { readFileSync } from 'node:fs'
import { join } from 'node:path'
import { setTimeout as delay } from 'node:timers/promises'
import { Daemon } from '../mesh/daemon.js'
import { Agent } from './agent.js'
import type { Link, Place } from './network.js'
import type { Sample } from './results.js'
import { SCRATCH } from './setup.js'

type Process = { pid: number | undefined }
type Running = Process & { stop(signal: 'SIGKILL'): Promise<void> }

/** Samples by system. */
export type Timed = Record<string, Sample[]>

/** One or more systems that are set up, and hold step 0. It passes a step on with each, and checks what arrives. */
export type Contender = (step: number) => Promise<Record<string, Sample>>

/** Linux counts it in hundredths of a second. */
export function processorMs(processes: Process[]): number {
  return processes
    .flatMap(({ pid }) => readFileSync(`/proc/${pid}/stat`, 'utf8').split(') ')[1].split(' ').slice(11, 13))
    .reduce((sum, ticks) => sum + 10 * Number(ticks), 0)
}

export function residentBytes({ pid }: Process, field: 'VmRSS' | 'VmHWM'): number {
  return 1024 * Number(new RegExp(`${field}:\\s+(\\d+)`).exec(readFileSync(`/proc/${pid}/status`, 'utf8'))?.[1])
}

/** Writes to every page of so many GiB, and ends. */
const TOUCH = 'Array.from({ length: process.argv[1] }, () => Buffer.alloc(2 ** 30, 1))'

export class Stage {
  /** GiB of free memory to touch before each timing. A virtual machine may have lent its free pages to its host. */
  static warmGiB = 0
  readonly python: string
  readonly place: Place
  readonly link: Link
  readonly newFolder: () => string
  readonly #processes: Running[] = []

  constructor(python: string, place: Place, link: Link, newFolder: () => string) {
    this.python = python
    this.place = place
    this.link = link
    this.newFolder = newFolder
    place.shape()
  }

  add(running: Running): void {
    this.#processes.push(running)
  }

  /** `side` is 0 for the publisher's host, and 1 for the follower's. */
  agent(side: number, command: string[]): Agent {
    const agent = new Agent([...this.place.hosts[side].prefix, ...command])
    this.#processes.push(agent)
    return agent
  }

  /** `build` is a checkout of weightsync that has been built. */
  async daemon(side: number, build: string, ...flags: string[]): Promise<Daemon> {
    const { ip, prefix } = this.place.hosts[side]
    const daemon = new Daemon(this.newFolder(), prefix, join(build, 'dist/src/cli/main.js'))
    this.#processes.push(await daemon.start('--listen', `${ip}:0`, ...flags))
    return daemon
  }

  /** Resolves once background work, such as a snapshot, has ended in every process, and the disk has all that was written. */
  async settle(): Promise<void> {
    for (let before = -Infinity; processorMs(this.#processes) - before > 10; await delay(120)) {
      before = processorMs(this.#processes)
      execFileSync('sync', ['-f', SCRATCH])
    }
  }

  /** Call it right before a timing. */
  async ready(): Promise<void> {
    await this.settle()
    if (Stage.warmGiB > 0) execFileSync(process.execPath, ['-e', TOUCH, String(Stage.warmGiB)])
  }

  /** Times the `count` steps that follow the last untimed one. The contenders change places at each step. */
  async inTurns(contenders: Contender[], count: number, warmUp = [2, 0]): Promise<Timed> {
    for (const step of warmUp) for (const contender of contenders) await contender(step)
    this.place.shape(this.link)
    const timed: Timed = {}
    const last = warmUp[warmUp.length - 1]
    for (let step = last + 1; step <= last + count; step++)
      for (const contender of step % 2 ? contenders : contenders.toReversed())
        for (const [system, sample] of Object.entries(await contender(step)))
          timed[system] = [...(timed[system] ?? []), sample]
    return timed
  }

  async stop(...processes: Running[]): Promise<void> {
    for (const each of processes) this.#processes.splice(this.#processes.indexOf(each), 1)
    await Promise.all(processes.map((each) => each.stop('SIGKILL')))
  }

  close(): Promise<void> {
    return this.stop(...this.#processes)
  }
}
