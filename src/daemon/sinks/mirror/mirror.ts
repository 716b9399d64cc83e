import { hasCode, quote, toWeightSyncError } from '../../../errors.js'
import { nameVersion } from '../../log/node-log.js'
import type { Sink, SinkNeeds } from '../sink.js'
import { mirrorVersion, removeFromMirror } from './folders.js'
import { MirrorLinks } from './links.js'
import type { MirroredModels } from './mirrored-models.js'

/** A copy in the mirror, with its header, and with what the store writes meanwhile. */
const HEADROOM = 2

interface MirrorSettings {
  root: string
  spare: number
  models: MirroredModels
  /** The sinks that load from it. */
  readers: Sink[]
}

/** For one model. */
export function mirrorSink({ root, spare, models, readers }: MirrorSettings, { node, log, signal }: SinkNeeds): Sink {
  const links = new MirrorLinks()
  return {
    name: 'mirror',
    async prepare(lease, delivery) {
      const { version } = lease
      const { model, seq, id } = version
      const inUse = readers.flatMap((sink) => sink.lastLoaded?.(model)?.folder ?? [])
      const write = (): ReturnType<typeof mirrorVersion> => mirrorVersion(root, lease, { links, spare, inUse, signal })
      await models.set(model, true)
      const { path, folder } = await write().catch(async (error: unknown) => {
        if (!hasCode(toWeightSyncError(error), 'disk_full')) throw error
        // If the store lies on the same disk, its spare versions make way.
        const files = [...(await lease.files()).values()].reduce((sum, { length }) => sum + length, 0)
        await node.freeDisk(HEADROOM * (version.modelBytes + files))
        return write()
      })
      log('info', 'mirror', `${quote(path)} holds ${nameVersion(version)}.`, { model, seq, id, path })
      Object.assign(delivery, { path, folder })
    },
    async drop(model) {
      await removeFromMirror(root, model)
      await models.set(model, false)
      log('info', 'unmirrored', `${quote(model)} was deleted, and is gone from the mirror.`, { model })
    },
  }
}
