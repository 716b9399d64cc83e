import { createHash } from 'node:crypto'
import { link } from 'node:fs/promises'
import { join } from 'node:path'
import { stampOf } from '../../../checkpoints/input-file.js'
import type { ReuseFile } from '../../../checkpoints/write-safetensors.js'
import { tensorBytes } from '../../../weights/tensors/layout.js'
import type { VersionSource } from '../../../weights/tensors/source.js'

/** Of all that goes into a file: its header, and the sums of its tensors' blocks. */
function digestOf({ layout, blockSums }: VersionSource, header: Uint8Array, tensors: readonly string[]): string {
  const digest = createHash('sha256').update(`${header.length} `).update(header)
  for (const name of tensors) {
    const bytes = tensorBytes(layout.tensors[layout.ownerIndex(name)])
    const [first, last] = [0, bytes - 1].map((offset) => layout.blocks.placeOf(name, offset))
    digest.update(`${bytes} `).update(blockSums.subarray(first, last + 1))
  }
  return digest.digest('hex')
}

/** What the files of weights in a model's mirror hold, so that the next version links those that it leaves alone. */
export class MirrorLinks {
  #files = new Map<string, { path: string; stamp: string }>()

  /** For a version that is being written into `staging`. Call `keep` once that has become `folder`. */
  begin(source: VersionSource, staging: string): { reuse: ReuseFile; keep(folder: string): Promise<void> } {
    const digests = new Map<string, string>()
    const reuse: ReuseFile = async (name, header, tensors) => {
      const digest = digestOf(source, header, tensors)
      const before = this.#files.get(digest)
      digests.set(digest, name)
      if (!before?.stamp || before.stamp !== (await stampOf(before.path))) return false
      // Some file systems have no hard links.
      return link(before.path, join(staging, name)).then(
        () => true,
        () => false,
      )
    }
    const keep = async (folder: string): Promise<void> => {
      this.#files = new Map()
      for (const [digest, name] of digests)
        this.#files.set(digest, { path: join(folder, name), stamp: await stampOf(join(folder, name)) })
    }
    return { reuse, keep }
  }
}
