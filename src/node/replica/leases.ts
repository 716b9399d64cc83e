import { WeightSyncError } from '../../errors.js'
import { nameOf } from '../../history/records/model-records.js'
import type { Tensors } from '../../weights/tensors.js'
import type { Lease } from '../api.js'
import type { Opened } from './holder.js'
import { toVersion } from './public-version.js'
import type { StoredVersions } from './stored-versions.js'

/** The versions of a model that callers have checked out. */
export class Leases {
  count = 0
  readonly #stored: StoredVersions

  constructor(stored: StoredVersions) {
    this.#stored = stored
  }

  /** A handle is never reused, so after its release it can only fail. It then keeps no weights alive. */
  grant(opened: Opened): Lease {
    return this.#handle(opened.version, { tensors: opened.tensors(), release: opened.release })
  }

  #handle(version: Opened['version'], open: { tensors: Tensors; release(): void } | undefined): Lease {
    const require = (): Tensors => {
      if (open) return open.tensors
      throw new WeightSyncError('released', `The lease on ${nameOf(version)} has been released. Check it out again.`)
    }
    this.count++
    return {
      version: toVersion(version),
      get tensors() {
        return require()
      },
      files: async () => {
        require()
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
