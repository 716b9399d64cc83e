import { raceSignal } from 'race-signal'
import type { Clock } from '../../clock.js'
import { quote, WeightSyncError } from '../../errors.js'
import { nameOf, refOf, type VersionRecord } from '../../history/records/model-records.js'
import { ReadWriteLock } from '../../weights/memory/lock.js'
import { sharedController, withSignals } from '../runtime/waiting.js'

const DEFAULT_LOCK_MS = 5000

/** The lock between those who read a model's live tensors and the version that is to replace them. */
export class Readers {
  readonly #lock = new ReadWriteLock()
  readonly #clock: Clock
  readonly #stopped: AbortSignal
  readonly #patienceMs: number
  #stuck = sharedController()

  constructor(clock: Clock, stopped: AbortSignal, patienceMs = DEFAULT_LOCK_MS) {
    this.#clock = clock
    this.#stopped = stopped
    this.#patienceMs = patienceMs
  }

  /** Has fired while they hold up a version. */
  get stuck(): AbortSignal {
    return this.#stuck.signal
  }

  /** Gives what leaves again. */
  enter(signal?: AbortSignal): Promise<() => void> {
    return signal ? withSignals([signal], (waiting) => this.#lock.read(waiting)) : this.#lock.read()
  }

  /** If they keep the version waiting, `onPending` is told, and other readers go on until those have left. */
  async exclude(version: VersionRecord, onPending: (error: WeightSyncError) => void): Promise<() => void> {
    if (this.#lock.readers === 0) return this.#lock.write()
    const cause = (): string =>
      `${this.#lock.readers} reader(s) have held the lock for over ${this.#patienceMs / 1000} s`
    const error = (): Error =>
      new WeightSyncError(
        'pending',
        `${cause()}, so ${nameOf(version)} is stored but not live yet. It is applied once they let go. Use checkout() for long requests.`,
        { details: refOf(version) },
      )
    const deadline = { clock: this.#clock, ms: this.#patienceMs, error }
    try {
      for (;;) {
        const left = this.#lock.presentReadersLeft()
        try {
          return await withSignals([this.#stopped], (waiting) => this.#lock.write(waiting), deadline)
        } catch (pending) {
          this.#stopped.throwIfAborted()
          onPending(pending as WeightSyncError)
          const message = `An earlier version of ${quote(version.model)} is pending: ${cause()}. Try again once they let go.`
          this.#stuck.abort(new WeightSyncError('busy', message))
          // Trying again any sooner would hold up every other reader for nothing.
          await raceSignal(left, this.#stopped)
        }
      }
    } finally {
      if (this.stuck.aborted) this.#stuck = sharedController()
    }
  }
}
