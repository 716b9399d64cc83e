import { invariant } from '../../errors.js'
import type { ScratchFile, Volume } from '../../history/folder/volume.js'
import { filedBytes } from '../../history/working/filing.js'
import { WorkingFile } from '../../history/working/working-file.js'
import type { Layout } from '../../weights/tensors/layout.js'
import type { Room } from './room.js'

/** Opens the node's working files, within the store's budget. */
export class WorkingFiles {
  /** What they take together. */
  bytes = 0
  readonly #volume: Pick<Volume, 'scratch'>
  readonly #room: Room
  readonly #open = new Set<ScratchFile>()

  constructor(volume: Pick<Volume, 'scratch'>, room: Room) {
    this.#volume = volume
    this.#room = room
  }

  /** A node without a data folder has none. */
  get arePossible(): boolean {
    return this.#volume.scratch !== undefined
  }

  /** With room for a whole copy. */
  open(layout: Layout, purpose: string): Promise<WorkingFile> {
    const reservation = this.#room.reservation({ purpose: `${purpose}, on disk,`, needsSnapshot: false })
    let taken = 0
    const take = async (bytes: number): Promise<void> => {
      await reservation.spill(bytes)
      taken += bytes
      this.bytes += bytes
    }
    const release = (): Promise<void> =>
      reservation.release().finally(() => {
        this.bytes -= taken
      })
    return WorkingFile.open(filedBytes(layout), { take, release }, () => this.#scratch())
  }

  /** Also those that somebody still uses. */
  async close(): Promise<void> {
    await Promise.allSettled([...this.#open].map((file) => file.close()))
  }

  async #scratch(): Promise<ScratchFile> {
    const file = await this.#volume.scratch?.()
    invariant(file, 'a model is held on disk only where there is one')
    this.#open.add(file)
    return { ...file, close: () => file.close().finally(() => this.#open.delete(file)) }
  }
}
