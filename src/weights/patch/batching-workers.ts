import { Batch, type BatchReply, type BatchRequest, copiedBytes, isShared, roomFor } from './batch.js'
import { INLINE_WORKERS, InlineJobs, type Job, type Jobs, type Use, type Workers, workOf } from './jobs.js'

export interface BatchingOptions {
  /** Has `doBatch` run somewhere else. */
  send(request: BatchRequest): Promise<BatchReply>
  batchBytes: number
  /** How many batches one run may have out. All runs together may have twice as many. */
  window: number
  /** A smaller run is not worth the messages. */
  leastBytes: number
  /** Nor is a smaller job, or one that takes longer to copy than to do, unless it has to wait its turn behind others anyway. */
  leastJobBytes: number
  /** Somebody may be waiting for a piece, and a shorter one is hashed sooner than a thread would get to it. */
  leastDigestBytes: number
}

/** The batches' shared memory. It is made on demand, and kept, since no thread could say when it would be freed. */
class Slots {
  readonly #free: SharedArrayBuffer[] = []
  readonly #bytes: number
  #unmade: number

  constructor(bytes: number, count: number) {
    this.#bytes = bytes
    this.#unmade = count
  }

  take(): SharedArrayBuffer | undefined {
    if (this.#free.length > 0 || this.#unmade === 0) return this.#free.pop()
    this.#unmade--
    return new SharedArrayBuffer(this.#bytes)
  }

  giveBack({ request }: Batch): void {
    this.#free.push(request.memory)
  }
}

interface Sent {
  batch: Batch
  reply: Promise<BatchReply>
  isBack: boolean
}

class Run implements Jobs {
  readonly #options: BatchingOptions
  readonly #slots: Slots
  readonly #sent: Sent[] = []
  readonly #inline = new InlineJobs()
  #open: Batch | undefined

  constructor(options: BatchingOptions, slots: Slots) {
    this.#options = options
    this.#slots = slots
  }

  async add<J extends Job>(job: J, use?: Use<J>): Promise<unknown> {
    const { batchBytes, window, leastJobBytes, leastDigestBytes } = this.#options
    const room = roomFor(job)
    const isIdle = !this.#open && this.#sent.length === 0
    const least = job.kind === 'digest' ? leastDigestBytes : Math.max(leastJobBytes, copiedBytes(job) / 2)
    const isSmall = isIdle && workOf(job) < least
    // Another thread would write to a copy. The order of writes does not matter.
    if (isSmall || (job.kind === 'scatter' && !isShared(job.base))) return this.#inline.add(job, use)
    if (!this.#open?.hasRoom(room)) this.#send()
    while (!this.#open) {
      const hasToWait = this.#sent.length >= window || this.#sent[0]?.isBack || room > batchBytes
      const memory = hasToWait ? undefined : this.#slots.take()
      if (memory) this.#open = new Batch(memory)
      else if (this.#sent.length > 0) await this.#useOldest()
      // Other runs may keep their batches for as long as they wait for a peer, or for this very run.
      else return this.#inline.add(job, use)
    }
    this.#open.add(job, use as Use)
    // Pieces come one by one, and somebody may be waiting for each.
    if (job.kind === 'digest' || this.#open.isFull) this.#send()
    return undefined
  }

  poll(): Promise<void> | undefined {
    return this.#sent[0]?.isBack ? this.#useOldest().then(() => this.poll()) : undefined
  }

  async finish(): Promise<void> {
    this.#send()
    while (this.#sent.length > 0) await this.#useOldest()
  }

  /** Memory is free only once the other thread has finished with it. */
  async abandon(): Promise<void> {
    this.#inline.end()
    if (this.#open) this.#slots.giveBack(this.#open)
    this.#open = undefined
    for (const { batch, reply } of this.#sent) await reply.catch(() => {}).then(() => this.#slots.giveBack(batch))
  }

  #send(): void {
    const batch = this.#open
    if (!batch) return
    this.#open = undefined
    const sent = { batch, reply: this.#options.send(batch.request), isBack: false }
    const note = (): void => {
      sent.isBack = true
    }
    sent.reply.then(note, note)
    this.#sent.push(sent)
  }

  async #useOldest(): Promise<void> {
    const { batch, reply } = this.#sent.shift() as Sent
    try {
      await batch.use(await reply)
    } finally {
      this.#slots.giveBack(batch)
    }
  }
}

/** Sends jobs away in batches, and does them itself when no memory for a batch is free. So no run waits for another. */
export class BatchingWorkers implements Workers {
  readonly #options: BatchingOptions
  readonly #slots: Slots

  constructor(options: BatchingOptions) {
    this.#options = options
    this.#slots = new Slots(options.batchBytes, 2 * options.window)
  }

  async run(bytes: number, work: (jobs: Jobs) => Promise<unknown>): Promise<unknown> {
    if (bytes < this.#options.leastBytes) return INLINE_WORKERS.run(bytes, work)
    const run = new Run(this.#options, this.#slots)
    try {
      await work(run)
      return await run.finish()
    } finally {
      await run.abandon()
    }
  }
}
