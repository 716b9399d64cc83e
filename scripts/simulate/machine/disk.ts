import { setImmediate } from 'node:timers/promises'
import type { ScratchFile, Volume } from '../../../src/history/folder/volume.js'

/** Paths with their bytes, and folders with `null`. */
export type Image = ReadonlyMap<string, Buffer | null>
export type Operation = 'write' | 'append' | 'sync' | 'rename' | 'remove' | 'makeFolder' | 'syncFolder'

interface Entry {
  data: Buffer | null
  synced: Buffer | null
}

const FOLDER: Entry = { data: null, synced: null }
const EMPTY = Buffer.alloc(0)

/** How much of what was not synced is left, for `image`. */
export const POWER_LOSS = (): number => 0
export const KILL = (): number => 1

export const failure = (code: string, syscall: string): Error =>
  Object.assign(new Error(`${code}: ${syscall}`), { code, syscall })
export const noSpace = (): Error => failure('ENOSPC', 'write')
const folderOf = (path: string): string => path.slice(0, Math.max(0, path.lastIndexOf('/'))) || '.'

/** A volume that promises only what POSIX does: bytes last once their file is synced, and names once their folder is. */
export class SimulatedDisk implements Volume {
  readonly durable = true
  capacity = Infinity
  used = 0
  /** Awaited before each operation. It may reject. */
  delay: (operation: Operation | 'read', path: string) => Promise<unknown> = () => setImmediate()
  /** Called around each change. They may throw. */
  before: (operation: Operation, path: string) => void = () => {}
  after: (operation: Operation, path: string) => void = () => {}
  readonly #scratches = new Set<{ data: Buffer }>()
  readonly #names = new Map<string, Entry>()
  /** For each name that has changed since its folder was synced, what it was then. */
  readonly #unsynced = new Map<string, Entry | undefined>()

  constructor(image: Image = new Map()) {
    for (const [path, data] of image) this.#name(path, data ? { data, synced: data } : FOLDER)
    this.#unsynced.clear()
  }

  /** What a restart finds. Each unsynced name, and each unsynced run of bytes, is kept to the share that `luck` gives. */
  image(luck: () => number): Image {
    const found = new Map<string, Buffer | null>()
    for (const path of [...new Set([...this.#names.keys(), ...this.#unsynced.keys()])].sort()) {
      const entry = (luck() < 0.5 && this.#unsynced.has(path) ? this.#unsynced : this.#names).get(path)
      if (!entry || (path.includes('/') && !found.has(folderOf(path)))) continue
      const { data, synced } = entry
      const kept = data && synced && data !== synced ? Math.round((data.length - synced.length) * luck()) : 0
      found.set(path, data && synced && kept > 0 ? data.subarray(0, synced.length + kept) : synced)
    }
    return found
  }

  /** `place` is from 0 to below 1. */
  flipBit(path: string, place: number): void {
    const entry = this.#entry(path)
    if (!entry.data?.length || entry.data !== entry.synced) return
    const bit = Math.floor(place * entry.data.length * 8)
    entry.data = entry.synced = Buffer.from(entry.data)
    entry.data[bit >> 3] ^= 1 << (bit & 7)
  }

  get scratchCount(): number {
    return this.#scratches.size
  }

  /** In each file without a name. */
  flipScratchBits(place: number): void {
    for (const { data } of this.#scratches) data[Math.floor(place * data.length)] ^= 1
  }

  /** As the end of the process does. */
  dropScratches(): void {
    for (const { data } of this.#scratches) this.used -= data.length
    this.#scratches.clear()
  }

  async scratch(): Promise<ScratchFile> {
    await this.delay('write', 'scratch')
    const file = { data: EMPTY }
    this.#scratches.add(file)
    return {
      read: async (target, position) => {
        if (target.length === 0) return
        await this.delay('read', 'scratch')
        if (!this.#scratches.has(file)) throw failure('EBADF', 'read')
        target.set(file.data.subarray(position, position + target.length))
      },
      write: async (bytes, position) => {
        await this.delay('write', 'scratch')
        if (!this.#scratches.has(file)) throw failure('EBADF', 'write')
        const growth = Math.max(0, position + bytes.length - file.data.length)
        if (growth > 0 && this.used + growth > this.capacity) throw noSpace()
        if (growth > 0) file.data = Buffer.concat([file.data], file.data.length + growth)
        this.used += growth
        file.data.set(bytes, position)
      },
      close: async () => {
        if (this.#scratches.delete(file)) this.used -= file.data.length
      },
    }
  }

  async read(path: string): Promise<Uint8Array | undefined> {
    await this.delay('read', path)
    return this.#names.get(path)?.data ?? undefined
  }

  async write(path: string, bytes: Uint8Array): Promise<void> {
    await this.#change('write', path, () => this.#extend(this.#create(path, { data: EMPTY, synced: EMPTY }), bytes))
    await this.#sync(path)
  }

  async append(path: string, bytes: Uint8Array): Promise<void> {
    await this.#change('append', path, () =>
      this.#extend(this.#names.get(path) ?? this.#create(path, { data: EMPTY, synced: EMPTY }), bytes),
    )
    await this.#sync(path)
  }

  rename(from: string, to: string): Promise<void> {
    return this.#change('rename', to, () => {
      this.#create(to, this.#entry(from))
      this.#name(from, undefined)
    })
  }

  remove(path: string): Promise<void> {
    return this.#change('remove', path, () => {
      if (this.#names.get(path) === FOLDER)
        for (const below of [...this.#names.keys()]) if (below.startsWith(`${path}/`)) this.#name(below, undefined)
      this.#name(path, undefined)
    })
  }

  makeFolder(path: string): Promise<void> {
    return this.#change('makeFolder', path, () => {
      for (let at = path; at !== '.'; at = folderOf(at)) this.#name(at, FOLDER)
    })
  }

  syncFolder(folder: string): Promise<void> {
    return this.#change('syncFolder', folder, () => {
      if (folder !== '.') this.#entry(folder)
      for (const path of this.#unsynced.keys()) if (folderOf(path) === folder) this.#unsynced.delete(path)
    })
  }

  async list(folder: string): Promise<Map<string, number>> {
    return new Map(
      [...this.#names].flatMap(([path, { data }]) =>
        data && path.startsWith(`${folder}/`) ? [[path, data.length]] : [],
      ),
    )
  }

  async freeBytes(): Promise<number> {
    return Math.max(0, this.capacity - this.used)
  }

  #sync(path: string): Promise<void> {
    return this.#change('sync', path, () => {
      this.#entry(path).synced = this.#entry(path).data
    })
  }

  #entry(path: string): Entry {
    const entry = this.#names.get(path)
    if (entry) return entry
    throw failure('ENOENT', 'open')
  }

  #name(path: string, entry: Entry | undefined): void {
    const before = this.#names.get(path)
    if (!this.#unsynced.has(path)) this.#unsynced.set(path, before)
    this.used += (entry?.data?.length ?? 0) - (before?.data?.length ?? 0)
    if (entry) this.#names.set(path, entry)
    else this.#names.delete(path)
  }

  #create(path: string, entry: Entry): Entry {
    if (path.includes('/')) this.#entry(folderOf(path))
    this.#name(path, entry)
    return entry
  }

  #extend(entry: Entry, bytes: Uint8Array): void {
    const fits = bytes.subarray(0, Math.max(0, this.capacity - this.used))
    entry.data = Buffer.concat([entry.data ?? EMPTY, fits])
    this.used += fits.length
    if (fits.length < bytes.length) throw noSpace()
  }

  async #change(operation: Operation, path: string, change: () => void): Promise<void> {
    await this.delay(operation, path)
    this.before(operation, path)
    change()
    this.after(operation, path)
  }
}
