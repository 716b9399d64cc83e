import { WeightSyncError } from '../../errors.js'
import { nameOf } from '../../history/content/replay.js'
import type { Tensors } from '../../weights/tensors.js'
import { tensorsOf } from '../../weights/weights.js'
import type { Lease } from '../api.js'
import { toVersion } from './public-version.js'
import type { Held, Replica } from './replica.js'

/** A handle is never reused, so after its release it can only fail. */
export function leaseOf(replica: Replica, given: Held): Lease {
  const { version } = given
  let held: { tensors: Tensors; release(): void } | undefined = {
    tensors: tensorsOf(given.weights),
    release: given.release,
  }
  const require = (): Tensors => {
    if (held) return held.tensors
    throw new WeightSyncError('released', `The lease on ${nameOf(version)} has been released. Check it out again.`)
  }
  replica.leases++
  return {
    version: toVersion(version),
    get tensors() {
      return require()
    },
    async files() {
      require()
      const read = replica.reader()
      const files = new Map<string, Uint8Array>()
      for (const { name, ...piece } of version.files) files.set(name, new Uint8Array(await read(piece)))
      return files
    },
    release() {
      if (held) replica.leases--
      held?.release()
      held = undefined
    },
  }
}
