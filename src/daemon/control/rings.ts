// Shared memory for uploads. The daemon makes each file itself, so it never opens a path that a client names.
import { randomUUID } from 'node:crypto'
import { once } from 'node:events'
import { open, rm } from 'node:fs/promises'
import { join } from 'node:path'
import { WeightSyncError } from '../../errors.js'
import type { Call } from './call.js'
import { RingReader } from './ring-reader.js'
import type { TensorBytes } from './stream-source.js'

const FOLDER = '/dev/shm'
/** Enough for the batches of several threads, and it fits a container's 64 MB. */
const RING_SIZE = { segments: 8, segmentBytes: 4 * 2 ** 20 }
const MAX_RINGS = 64

interface Ring {
  fd: number
  /** The request that keeps it open. */
  call: Call
  /** Settles when the upload that it carries has ended. */
  upload?: Promise<unknown>
}

const closed = (): WeightSyncError =>
  new WeightSyncError('aborted', 'That ring has closed. Open another, and try again.')

export class Rings {
  readonly #open = new Map<string, Ring>()

  /** Runs until the call is aborted. The file is empty until the client has opened and unlinked it. */
  async serve(call: Call): Promise<void> {
    if (this.#open.size >= MAX_RINGS)
      throw new WeightSyncError('busy', `${MAX_RINGS} rings are open, which is the limit. Upload without one.`)
    const name = `weightsync-${randomUUID()}`
    const path = join(FOLDER, name)
    const file = await open(path, 'wx+', 0o600).catch((cause: unknown) => {
      throw new WeightSyncError('not_found', `There is no shared memory at ${FOLDER}. Upload without a ring.`, {
        cause,
      })
    })
    const ring: Ring = { fd: file.fd, call }
    this.#open.set(name, ring)
    try {
      await call.sendLine({ event: 'ring', name, ...RING_SIZE })
      if (!call.signal.aborted) await once(call.signal, 'abort')
    } finally {
      this.#open.delete(name)
      // Until then threads may be reading, and the descriptor must not come to mean another file.
      await Promise.all([Promise.resolve(ring.upload).then(() => file.close()), rm(path, { force: true })])
    }
  }

  /** Gives `work` where the upload's tensors come from. A ring that is not read to the end closes, so its client stops. */
  async use<T>(call: Call, work: (tensors: TensorBytes | undefined) => Promise<T>): Promise<T> {
    const name = call.header('weightsync-ring')
    if (name === undefined) return work(undefined)
    const ring = this.#open.get(name)
    if (!ring) throw closed()
    if (ring.upload) throw new WeightSyncError('bad_argument', 'That ring carries another upload. Open one for each.')
    const reader = new RingReader({ fd: ring.fd, ...RING_SIZE }, call.body, () =>
      ring.call.sendLine({ event: 'taken' }).catch(() => {}),
    )
    const ended = Promise.withResolvers<void>()
    ring.upload = ended.promise
    try {
      return await work(reader)
    } finally {
      ring.upload = undefined
      ended.resolve()
      if (!reader.hasEnded) ring.call.abort(closed())
    }
  }
}
