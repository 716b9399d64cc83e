import { WeightSyncError } from '../../errors.js'
import { nameOf, type VersionRecord } from '../../history/records/model-records.js'
import { sumBlock } from '../../weights/codecs/checksum.js'
import { copyIndices, countOf, loadChange } from '../../weights/patch/change.js'
import { unitBytes } from '../../weights/tensors/dtypes.js'
import type { Lease } from '../api.js'
import type { HostedModel, OpenVersion } from '../daemon-api.js'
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

  grant(opened: Opened): Lease {
    if (opened.place === 'disk') opened.release()
    const { weights, ...handle } = this.#handle(opened.version, { weights: opened.tensors(), release: opened.release })
    Object.assign(handle, { [Symbol.dispose]: handle.release })
    return Object.defineProperty(handle, 'tensors', { get: weights, enumerable: true }) as Lease
  }

  lend(opened: Opened, model: Pick<HostedModel, 'changesBetween'>): OpenVersion {
    const { weights, ...handle } = this.#handle(opened.version, { weights: opened.source, release: opened.release })
    const { source } = opened
    const sums = async (): Promise<BigUint64Array> => {
      const found: bigint[] = []
      for (const block of source.layout.blocks) found.push(sumBlock(await source.readBlock(block)))
      return BigUint64Array.from(found)
    }
    const changesSince: OpenVersion['changesSince'] = async (id) => {
      const changes = id === handle.version.id ? new Map() : model.changesBetween(id, handle.version.id)
      if (!changes) return undefined
      return async (visit) => {
        for (const span of source.layout.spans) {
          if (!changes.has(span.tensor.name)) continue
          const change = await loadChange(changes.get(span.tensor.name))
          if (change === 'whole') {
            await visit(span, undefined)
            continue
          }
          const width = unitBytes(span.tensor.dtype)
          const indices = copyIndices(change, 0, new Uint32Array(countOf(change)))
            .filter((at) => at * width >= span.offset && at * width < span.offset + span.length)
            .map((at) => at - span.offset / width)
          const bytes = await source.read(span.tensor.name, span.offset, span.length)
          const values = new Uint8Array(indices.length * width)
          for (const [i, at] of indices.entries()) values.set(bytes.subarray(at * width, (at + 1) * width), i * width)
          if (indices.length > 0) await visit(span, { indices, values })
        }
      }
    }
    Object.assign(handle, { sums, changesSince })
    return Object.defineProperty(handle, 'source', { get: weights, enumerable: true }) as OpenVersion
  }

  /** A handle is never reused, so after its release it can only fail. It then keeps no weights alive. */
  #handle<T>(
    version: VersionRecord,
    open: { weights: T; release(): void } | undefined,
  ): Omit<OpenVersion, 'source' | 'sums' | 'changesSince'> & { weights(): T } {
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
