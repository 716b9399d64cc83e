import { tmpdir } from 'node:os'
import { formatBytes, quote, WeightSyncError } from '../../errors.js'
import type { Coding } from '../../weights/patch/jobs.js'
import { sourceOfWeights } from '../../weights/patch/weights.js'
import type { Layout } from '../../weights/tensors/layout.js'
import type { TensorSource, VersionSource } from '../../weights/tensors/source.js'
import type { PieceReader } from '../content/payload.js'
import { patchInPlace, replay } from '../content/replay.js'
import { diskVolume, openScratch, type ScratchFile } from '../folder/volume.js'
import type { VersionRecord } from '../records/model-records.js'
import { onward, type WholeRoute } from '../records/route.js'
import { filePath, fileRoute } from '../working/file-route.js'
import { filedBytes } from '../working/filing.js'
import { WorkingFile } from '../working/working-file.js'

/** A version's weights, which can be turned into those of its child. */
export interface Rebuilt {
  readonly source: TensorSource & VersionSource
  /** After a failure they are neither. */
  advance(child: VersionRecord, read: PieceReader): Promise<void>
  release(): void
}

/** Where a check rebuilds versions: in memory, or if that is short, in the system's folder for temporary files. */
export class Workspace {
  readonly coding: Coding
  readonly #maxMemory: number
  readonly #files: ScratchFile[] = []

  constructor(coding: Coding, maxMemory = Infinity) {
    this.coding = coding
    this.#maxMemory = maxMemory
  }

  async rebuild(route: WholeRoute, read: PieceReader): Promise<Rebuilt> {
    const { coding } = this
    const version = route.base
    if (2 * version.modelBytes <= this.#maxMemory) {
      let weights = await replay(route, read, coding)
      return {
        get source() {
          return sourceOfWeights(weights)
        },
        async advance(child, from) {
          weights = await patchInPlace({ version, weights }, onward([child]), from, coding)
        },
        release: () => {},
      }
    }
    let source = await fileRoute(route, read, coding, (layout) => this.#open(layout))
    return {
      get source() {
        return source
      },
      async advance(child, from) {
        const parent = source
        source = await filePath({ version, source }, onward([child]), from, coding)
        parent.release()
      },
      release: () => source.release(),
    }
  }

  async close(): Promise<void> {
    await Promise.allSettled(this.#files.map((file) => file.close()))
  }

  #open(layout: Layout): Promise<WorkingFile> {
    const folder = tmpdir()
    const take = async (bytes: number): Promise<void> => {
      if (bytes <= (await diskVolume(folder).freeBytes())) return
      const message = `The model is too large to check in memory, and ${quote(folder)} lacks room for ${formatBytes(bytes)} more.`
      throw new WeightSyncError('disk_full', `${message} Set TMPDIR to a folder that has it.`)
    }
    const open = async (): Promise<ScratchFile> => this.#files[this.#files.push(await openScratch(folder)) - 1]
    return WorkingFile.open(filedBytes(layout), { take, release: async () => {} }, open)
  }
}
