// The file that holds a model's weights where memory cannot. It is a cache of the store, and goes with its process.
import type { ScratchFile } from '../folder/volume.js'

/** The file grows by so much of the model at once, since asking for room may take stock of the whole store. */
const GROWTH_SHARE = 1 / 64

/** Room for one span: its bytes, and after them a log of the patches that later versions have made to those. */
export interface Slot {
  readonly position: number
  readonly length: number
  /** The versions that use it, staged ones too. */
  users: number
  /** How much of the log has been written, for whichever version. */
  logged: number
  /** How long the log may get. */
  limit: number
}

/** The disk that a working file may take. */
export interface Allotment {
  /** Throws if so much more does not fit. */
  take(bytes: number): Promise<void>
  release(): Promise<void>
}

export const logRoom = (spanBytes: number): number => (spanBytes >> 3) & ~7
export const slotBytes = (spanBytes: number): number => ((spanBytes + 7) & ~7) + logRoom(spanBytes)

/** Hands out slots, and takes them back for others of the same size. It is closed when its last user lets go. */
export class WorkingFile {
  readonly file: ScratchFile
  readonly #allotment: Allotment
  readonly #growth: number
  /** Positions, by the length of a span. */
  readonly #free = new Map<number, number[]>()
  #allotted: number
  #end = 0
  #users = 0

  private constructor(file: ScratchFile, allotment: Allotment, bytes: number) {
    this.file = file
    this.#allotment = allotment
    this.#allotted = bytes
    this.#growth = Math.ceil(bytes * GROWTH_SHARE)
  }

  /** With room for so many bytes of slots. The allotment is released with the file, or if that cannot be had. */
  static async open(bytes: number, allotment: Allotment, open: () => Promise<ScratchFile>): Promise<WorkingFile> {
    try {
      await allotment.take(bytes)
      return new WorkingFile(await open(), allotment, bytes)
    } catch (error) {
      await allotment.release()
      throw error
    }
  }

  /** The caller is its one user. */
  async newSlot(length: number): Promise<Slot> {
    const bytes = slotBytes(length)
    let position = this.#free.get(length)?.pop()
    while (position === undefined && this.#end + bytes > this.#allotted) {
      const more = Math.max(bytes, this.#growth)
      await this.#allotment.take(more)
      this.#allotted += more
    }
    if (position === undefined) {
      position = this.#end
      this.#end += bytes
    }
    return { position, length, users: 1, logged: 0, limit: logRoom(length) }
  }

  leave(slot: Slot): void {
    if (--slot.users > 0) return
    if (!this.#free.get(slot.length)?.push(slot.position)) this.#free.set(slot.length, [slot.position])
  }

  addUser(): void {
    this.#users++
  }

  removeUser(): void {
    // Nothing is lost if closing fails.
    if (--this.#users === 0) void Promise.allSettled([this.file.close(), this.#allotment.release()])
  }
}
