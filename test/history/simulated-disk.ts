import { posix } from 'node:path'
import { setImmediate } from 'node:timers/promises'
import { Files } from '../../src/history/folder/files.js'
import { createHostedNode } from '../../src/node/create-node.js'

const FOLDER = { data: null, synced: null }
const EMPTY = Buffer.alloc(0)
const failure = (code, syscall) => Object.assign(new Error(`${code}: ${syscall}`), { code, syscall })

/** A volume that promises only what POSIX does: bytes last once their file is synced, and names once their folder is. */
export class SimulatedDisk {
  durable = true
  capacity = Infinity
  /** Called before each change. It may throw. */
  before = (_operation, _path) => {}
  after = (_operation, _path) => {}
  #names = new Map()
  #syncedNames = new Map()

  /** `image` maps paths to bytes, and folders to `null`. */
  constructor(image = new Map()) {
    for (const [path, data] of image) this.#names.set(path, data ? { data, synced: data } : FOLDER)
    this.#syncedNames = new Map(this.#names)
  }

  /** What a restart finds. Each unsynced name, and each unsynced run of bytes, is kept to the share that `luck` gives. */
  image(luck) {
    const found = new Map()
    for (const path of [...new Set([...this.#names.keys(), ...this.#syncedNames.keys()])].sort()) {
      const entry = (luck() >= 0.5 ? this.#names : this.#syncedNames).get(path)
      if (!entry || (path.includes('/') && !found.has(posix.dirname(path)))) continue
      const { data, synced } = entry
      const kept = data === synced ? 0 : Math.round((data.length - synced.length) * luck())
      found.set(path, kept === 0 ? synced : data.subarray(0, synced.length + kept))
    }
    return found
  }

  get used() {
    return [...this.#names.values()].reduce((sum, { data }) => sum + (data?.length ?? 0), 0)
  }

  async read(path) {
    return this.#names.get(path)?.data
  }

  async write(path, bytes) {
    await this.#change('write', path, () => {
      this.#create(path, { data: EMPTY, synced: EMPTY })
      this.#extend(path, bytes)
    })
    await this.#sync(path)
  }

  async append(path, bytes) {
    await this.#change('append', path, () => {
      if (!this.#names.has(path)) this.#create(path, { data: EMPTY, synced: EMPTY })
      this.#extend(path, bytes)
    })
    await this.#sync(path)
  }

  #sync(path) {
    return this.#change('sync', path, () => {
      this.#entry(path).synced = this.#entry(path).data
    })
  }

  rename(from, to) {
    return this.#change('rename', to, () => {
      this.#create(to, this.#entry(from))
      this.#names.delete(from)
    })
  }

  remove(path) {
    return this.#change('remove', path, () => this.#names.delete(path))
  }

  makeFolder(path) {
    return this.#change('makeFolder', path, () => {
      for (let at = path; at !== '.'; at = posix.dirname(at)) this.#names.set(at, FOLDER)
    })
  }

  syncFolder(folder) {
    return this.#change('syncFolder', folder, () => {
      if (folder !== '.') this.#entry(folder)
      for (const path of [...this.#names.keys(), ...this.#syncedNames.keys()]) {
        if (posix.dirname(path) !== folder) continue
        if (this.#names.has(path)) this.#syncedNames.set(path, this.#names.get(path))
        else this.#syncedNames.delete(path)
      }
    })
  }

  async list(folder) {
    const files = [...this.#names].filter(([path, { data }]) => data && path.startsWith(`${folder}/`))
    return new Map(files.map(([path, { data }]) => [path, data.length]))
  }

  async freeBytes() {
    return Math.max(0, this.capacity - this.used)
  }

  #entry(path) {
    if (!this.#names.has(path)) throw failure('ENOENT', 'open')
    return this.#names.get(path)
  }

  #create(path, entry) {
    if (path.includes('/')) this.#entry(posix.dirname(path))
    this.#names.set(path, entry)
  }

  #extend(path, bytes) {
    const fits = bytes.subarray(0, Math.max(0, this.capacity - this.used))
    this.#entry(path).data = Buffer.concat([this.#entry(path).data, fits])
    if (fits.length < bytes.length) throw noSpace()
  }

  async #change(operation, path, change) {
    await setImmediate()
    this.before(operation, path)
    change()
    this.after(operation, path)
  }
}

export const noSpace = () => failure('ENOSPC', 'write')
export const POWER_LOSS = () => 0
export const KILL = () => 1

/** A real node on a simulated disk. The caller stops it. */
export function nodeOn(disk, options = {}) {
  return createHostedNode({ listen: [], ...options }, async () => ({ files: new Files(disk), close: async () => {} }))
}

export const readerOf = (disk) => async () => new Files(disk, true)
