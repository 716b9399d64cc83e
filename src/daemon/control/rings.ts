// Shared memory for uploads. The daemon makes each file itself, so it never opens a path that a client names.
import { randomUUID } from 'node:crypto'
import { once } from 'node:events'
import { readSync } from 'node:fs'
import { open, rm } from 'node:fs/promises'
import { join } from 'node:path'
import { WeightSyncError } from '../../errors.js'
import type { ByteReader } from './byte-reader.js'
import type { Call } from './call.js'
import type { TensorBytes } from './stream-source.js'

const FOLDER = '/dev/shm'
/** Small enough to stay in the processor's cache, and to fit a container's 64 MB several times. */
const SIZE = { segments: Number(process.env.X_SEGS ?? 6), segmentBytes: Number(process.env.X_SEG ?? 2) * 2 ** 20 }
const MAX_RINGS = 64

interface Ring {
  fd: number
  /** The request that keeps it open. */
  call: Call
  isInUse: boolean
}

const closed = (): WeightSyncError =>
  new WeightSyncError('aborted', 'That ring has closed. Open another, and try again.')

/** The tensors of one upload. Its body says, for each segment in turn, how many bytes that now holds. */
class RingReader implements TensorBytes {
  hasEnded = false
  readonly #ring: Ring
  readonly #body: ByteReader
  #segments = 0
  #position = 0
  #left = 0

  constructor(ring: Ring, body: ByteReader) {
    this.#ring = ring
    this.#body = body
  }

  async fill(target: Uint8Array): Promise<number> {
    let filled = 0
    while (filled < target.length && (this.#left > 0 || (await this.#nextSegment()))) {
      const { fd, call } = this.#ring
      if (call.signal.aborted) throw closed()
      const count = readSync(fd, target, filled, Math.min(this.#left, target.length - filled), this.#position)
      if (count === 0)
        throw new WeightSyncError('truncated', "The ring's file is too short. Give it its whole size first.")
      filled += count
      this.#position += count
      this.#left -= count
      if (this.#left === 0) call.sendLine({ event: 'taken' }).catch(() => {})
    }
    return filled
  }

  async #nextSegment(): Promise<boolean> {
    const count = await this.#body.collect(4)
    this.hasEnded = count.length === 0
    if (this.hasEnded) return false
    this.#left = count.length === 4 ? count.readUInt32LE() : 0
    this.#position = (this.#segments++ % SIZE.segments) * SIZE.segmentBytes
    if (this.#left > 0 && this.#left <= SIZE.segmentBytes) return true
    throw new WeightSyncError(
      'malformed',
      `A ring's segment holds 1 to ${SIZE.segmentBytes} bytes. Send that as 4 bytes.`,
    )
  }
}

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
    this.#open.set(name, { fd: file.fd, call, isInUse: false })
    try {
      await call.sendLine({ event: 'ring', name, ...SIZE })
      if (!call.signal.aborted) await once(call.signal, 'abort')
    } finally {
      this.#open.delete(name)
      await Promise.all([file.close(), rm(path, { force: true })])
    }
  }

  /** Gives `work` where the upload's tensors come from. A ring that is not read to the end closes, so its client stops. */
  async use<T>(call: Call, work: (tensors: TensorBytes | undefined) => Promise<T>): Promise<T> {
    const name = call.header('weightsync-ring')
    if (name === undefined) return work(undefined)
    const ring = this.#open.get(name)
    if (!ring) throw closed()
    if (ring.isInUse) throw new WeightSyncError('bad_argument', 'That ring carries another upload. Open one for each.')
    const reader = new RingReader(ring, call.body)
    ring.isInUse = true
    try {
      return await work(reader)
    } finally {
      ring.isInUse = false
      if (!reader.hasEnded) ring.call.abort(closed())
    }
  }
}
