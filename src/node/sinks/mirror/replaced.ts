// The folders that a model's link no longer leads to, which somebody may still be loading.
import { readdir, rm, statfs } from 'node:fs/promises'
import { join } from 'node:path'

const GRACE_MS = 10 * 60_000

export class ReplacedFolders {
  /** Oldest first. `bytes` is about what its removal frees. */
  readonly #folders = new Map<string, { since: number; bytes: number }>()

  /** `inUse` are paths that stay. */
  constructor(
    readonly store: string,
    readonly inUse: () => string[],
  ) {}

  add(name: string, bytes: number): void {
    this.#folders.set(name, { since: performance.now(), bytes })
  }

  /** Takes up what an earlier daemon, or a write that failed, has left. Only folders of versions have a grace. */
  async find(current: string | undefined, bytes: number): Promise<void> {
    const found = (await readdir(this.store)).filter((name) => !this.#folders.has(name))
    for (const name of found.sort((a, b) => Number.parseInt(a, 10) - Number.parseInt(b, 10))) {
      if (/^\d/.test(name)) this.add(name, bytes)
      else await this.#remove(name)
    }
    if (current) this.#folders.delete(current)
  }

  /** But for the last `spare`, they stay for the grace, and take at most half of the room that `needed` bytes leave. */
  async sweep(spare: number, needed: number): Promise<void> {
    const folders = [...this.#folders].slice(0, Math.max(0, this.#folders.size - spare))
    if (folders.length === 0) return
    const { bavail, bsize } = await statfs(this.store)
    let held = folders.reduce((sum, [, { bytes }]) => sum + bytes, 0)
    const room = (bavail * bsize + held - needed) / 2
    for (const [name, { since, bytes }] of folders) {
      if (held <= room && performance.now() - since < GRACE_MS) return
      if (!this.inUse().includes(join(this.store, name)) && (await this.#remove(name))) held -= bytes
    }
  }

  /** A network file system keeps a folder in which a reader has a file open. It is tried again. */
  #remove(name: string): Promise<boolean> {
    const removing = rm(join(this.store, name), { recursive: true, force: true })
    return removing.then(() => this.#folders.delete(name)).catch(() => false)
  }
}
