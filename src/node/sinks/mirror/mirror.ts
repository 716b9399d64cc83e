import PQueue from 'p-queue'
import { hasCode, quote, toWeightSyncError } from '../../../errors.js'
import { nameVersion, type Sink, type SinkNeeds } from '../sink.js'
import { ModelFolders } from './folders.js'
import type { MirroredModels } from './mirrored-models.js'

/** A copy in the mirror, with its header, and with what the store writes meanwhile. */
const HEADROOM = 2

interface MirrorSettings {
  root: string
  model: string
  /** How many replaced folders stay past their grace. The one being replaced is the first. */
  spare: number
  models: MirroredModels
  /** The sinks that load from it. */
  readers: Sink[]
}

export function mirrorSink(
  { root, model, spare, models, readers }: MirrorSettings,
  needs: Omit<SinkNeeds, 'dir'>,
): Sink {
  const { node, log, signal } = needs
  const folders = new ModelFolders(root, model, () => readers.flatMap((sink) => sink.lastLoaded?.(model)?.folder ?? []))
  const { link: path, replaced } = folders
  const turns = new PQueue({ concurrency: 1 })
  let needed = 0
  return {
    name: 'The mirror',
    async prepare(lease, delivery) {
      const { version } = lease
      const write = (room: number): Promise<string> =>
        turns.add(() => folders.show(lease, () => replaced.sweep(spare - 1, room), signal))
      needed =
        HEADROOM * [...(await lease.files()).values()].reduce((sum, { length }) => sum + length, version.modelBytes)
      await models.set(model, true)
      const folder = await write(needed).catch(async (error: unknown) => {
        if (!hasCode(toWeightSyncError(error), 'disk_full')) throw error
        // Replaced folders make way, and so do the store's spare versions if it lies on the same disk.
        await turns.add(() => replaced.sweep(spare - 1, Infinity))
        await node.freeDisk(needed)
        return write(Infinity)
      })
      log('info', 'mirror', `${quote(path)} holds ${nameVersion(version)}.`, {
        model,
        seq: version.seq,
        id: version.id,
        path,
      })
      Object.assign(delivery, { path, folder })
    },
    async check() {
      if (turns.pending === 0)
        await turns.add(() => folders.check().then(() => replaced.sweep(spare, needed).catch(() => {})))
    },
    async drop() {
      await turns.add(() => folders.remove())
      await models.set(model, false)
      log('info', 'unmirrored', `${quote(model)} is no longer served, and is gone from the mirror.`, { model })
    },
  }
}
