import { fileIn } from '../../checkpoints/tree/file-in.js'
import { WeightSyncError } from '../../errors.js'
import { nameOf, type VersionRecord } from '../../history/records/model-records.js'
import { sha256 } from '../../history/records/record.js'
import type { Coding } from '../../weights/patch/jobs.js'
import type { Lease } from '../api.js'
import type { OpenVersion } from '../daemon-api.js'
import { changesSince } from './changes.js'
import type { Opened } from './holder.js'
import { toVersion } from './public-version.js'
import type { StoredVersions } from './stored-versions.js'

/** The versions of a model that callers have checked out. */
export class Leases {
  count = 0
  readonly #stored: StoredVersions
  readonly #coding: Coding

  constructor(stored: StoredVersions, coding: Coding) {
    this.#stored = stored
    this.#coding = coding
  }

  grant(opened: Opened): Lease {
    if (opened.place === 'disk') opened.release()
    const { weights, ...handle } = this.#handle(opened.version, { weights: opened.tensors(), release: opened.release })
    const file = async (path: string): Promise<Uint8Array> => {
      const companions = await handle.files()
      return fileIn(weights(), companions, path)
    }
    Object.assign(handle, { file, [Symbol.dispose]: handle.release })
    return Object.defineProperty(handle, 'tensors', { get: weights, enumerable: true }) as Lease
  }

  lend(opened: Opened): OpenVersion {
    const { weights, ...handle } = this.#handle(opened.version, { weights: opened, release: opened.release })
    return {
      ...handle,
      get source() {
        return weights().source
      },
      filesId: sha256(JSON.stringify(opened.version.files.map(({ name, hash }) => [name, hash]))),
      sums: async () => weights().source.blockSums,
      changesSince: async (id) => changesSince(id, weights(), this.#stored, this.#coding),
    }
  }

  /** A handle is never reused, so after its release it can only fail. It then keeps no weights alive. */
  #handle<T>(
    version: VersionRecord,
    open: { weights: T; release(): void } | undefined,
  ): Omit<OpenVersion, 'source' | 'filesId' | 'sums' | 'changesSince'> & { weights(): T } {
    const weights = (): T => {
      if (open) return open.weights
      throw new WeightSyncError('released', `The lease on ${nameOf(version)} has been released. Check it out again.`)
    }
    this.count++
    return {
      version: toVersion(version),
      weights,
      files: async () => {
        weights()
        const read = this.#stored.reader()
        const files = new Map<string, Uint8Array>()
        for (const { name, ...piece } of version.files) files.set(name, new Uint8Array(await read(piece)))
        return files
      },
      release: () => {
        if (open) this.count--
        open?.release()
        open = undefined
      },
    }
  }
}
