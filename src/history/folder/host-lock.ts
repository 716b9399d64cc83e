// Keeps other hosts out of a folder that they share, where a socket says nothing: it lives in one kernel.
//
// The user of the folder keeps an empty file, whose time it moves on every second. A contender that sees the time move
// is refused, and one that sees it stand still takes over. No two clocks are compared, and no data block is needed.
import { open, readdir, readFile, rm, stat, utimes, writeFile } from 'node:fs/promises'
import { hostname } from 'node:os'
import { join } from 'node:path'
import type { Clock } from '../../clock.js'
import { quote, WeightSyncError } from '../../errors.js'
import { sha256 } from '../records/record.js'

const BEAT_MS = 1000
/** A host whose file stands still for this long is dead. */
const SILENCE_MS = 10_000
const LOOK_EVERY_MS = 250
/** Some file systems keep times to two seconds. */
const STAMP_STEP_S = 2
const NAME = /^host-([0-9a-f]+)-([0-9a-f]{12})-(.*)$/

export const isHostFile = (name: string): boolean => NAME.test(name)

/** The same for two processes only if each could reach the other's socket in the folder. */
async function viewOf(folder: string): Promise<string> {
  const kernel = await readFile('/proc/sys/kernel/random/boot_id', 'utf8').catch(hostname)
  return sha256(`${kernel} ${(await stat(folder)).dev}`).slice(0, 12)
}

/** NFS answers `stat` from a cache, but asks the server at each `open`. */
async function stampOf(path: string): Promise<number | undefined> {
  const file = await open(path, 'r').catch((error: NodeJS.ErrnoException) => {
    if (error.code !== 'ENOENT' && error.code !== 'ESTALE') throw error
  })
  return (await file?.stat().finally(() => file.close()))?.mtimeMs
}

export class HostLock {
  readonly #folder: string
  readonly #name: string
  readonly #clock: Clock
  readonly #lost = new AbortController()
  #stamp: number
  #beatAt: number
  #cancel = (): void => {}
  #released = false

  private constructor(folder: string, name: string, clock: Clock) {
    this.#folder = folder
    this.#name = name
    this.#clock = clock
    this.#stamp = Math.floor(clock.date() / 1000)
    this.#beatAt = clock.now()
  }

  /** The caller has the socket lock, so whoever has its view of the folder is dead. `id` is unique. */
  static async take(folder: string, id: string, clock: Clock): Promise<HostLock> {
    const view = await viewOf(folder)
    const lock = new HostLock(folder, `host-${id}-${view}-${hostname().replace(/[^\w.-]/g, '_')}`, clock)
    await writeFile(join(folder, lock.#name), '', { mode: 0o600 })
    lock.#beatLater()
    try {
      const others = (await readdir(folder)).filter((name) => isHostFile(name) && name !== lock.#name)
      await lock.#outwait(others.filter((name) => NAME.exec(name)?.[2] !== view))
      for (const name of others) await rm(join(folder, name), { force: true })
      return lock
    } catch (error) {
      await lock.release()
      throw error
    }
  }

  /** Fires if another host has taken the folder over, as it may while this one is paused. */
  get lost(): AbortSignal {
    return this.#lost.signal
  }

  /** Await it before each change to the folder. */
  async confirm(): Promise<void> {
    if (this.#clock.now() - this.#beatAt > SILENCE_MS / 2) await this.#beat()
    this.lost.throwIfAborted()
  }

  async release(): Promise<void> {
    this.#released = true
    this.#cancel()
    await rm(join(this.#folder, this.#name), { force: true })
  }

  async #outwait(names: string[]): Promise<void> {
    const stamps = new Map<string, number | undefined>()
    for (const name of names) stamps.set(name, await stampOf(join(this.#folder, name)))
    for (const until = this.#clock.now() + SILENCE_MS; stamps.size > 0 && this.#clock.now() < until; ) {
      await new Promise<void>((resolve) => this.#clock.after(LOOK_EVERY_MS, resolve))
      for (const [name, before] of stamps) {
        const stamp = await stampOf(join(this.#folder, name))
        if (stamp === undefined) stamps.delete(name)
        else if (stamp !== before) {
          throw new WeightSyncError(
            'folder_in_use',
            `A node on host ${quote(NAME.exec(name)?.[3] ?? '')} is using the data folder ${quote(this.#folder)}. Stop it, or give this one a folder of its own with --dir.`,
          )
        }
      }
    }
  }

  #beatLater(): void {
    if (this.#released || this.lost.aborted) return
    // A beat that fails is tried again, and `confirm` lets nothing be written meanwhile.
    const beat = (): void =>
      void this.#beat()
        .catch(() => {})
        .then(() => this.#beatLater())
    this.#cancel = this.#clock.after(BEAT_MS, beat, { idle: true })
  }

  async #beat(): Promise<void> {
    const began = this.#clock.now()
    this.#stamp += STAMP_STEP_S
    try {
      await utimes(join(this.#folder, this.#name), this.#stamp, this.#stamp)
      this.#beatAt = began
    } catch (error) {
      if (!['ENOENT', 'ESTALE'].includes((error as NodeJS.ErrnoException).code ?? '')) throw error
      if (this.#released) return
      const message = `This node no longer has the data folder ${quote(this.#folder)}: another host took it over while this one was silent, or it was removed. The node stops.`
      this.#lost.abort(new WeightSyncError('folder_in_use', message))
    }
  }
}
