// Tells a second node that runs with this node's key from this node's own past.
//
// Both show as a card or report under our peer id that this run did not sign. So each run has a random name, and lists
// in its notices the names of the others that it has seen. A run that has ended cannot know ours.
import { WeightSyncError } from '../../errors.js'
import { type CardRecord, MAX_OTHER_RUNS, type ReportRecord } from '../../history/records/member-records.js'
import type { Env } from '../runtime/env.js'

/** A twin that has not been heard of for this long has stopped. */
const REMEMBER_MS = 10 * 60_000

export function twinError(peer: string): WeightSyncError {
  return new WeightSyncError(
    'key_in_use',
    `Two nodes run with the key of ${peer}, as they do when a data folder has been copied. Stop one, and join it anew with an empty folder.`,
  )
}

export class TwinWatch {
  readonly #env: Env
  readonly #run: string
  #others: string[] = []
  #twinAt = -Infinity

  constructor(env: Env) {
    this.#env = env
    this.#run = env.randomBytes(6).toString('base64url')
  }

  get hasTwin(): boolean {
    return this.#env.now() - this.#twinAt < REMEMBER_MS
  }

  /** For this run's cards and reports. */
  get fields(): Pick<CardRecord, 'run' | 'seen' | 'twin'> {
    return { run: this.#run, seen: this.#others, twin: this.hasTwin }
  }

  isOurs({ run }: CardRecord | ReportRecord): boolean {
    return run === this.#run
  }

  /** Takes a notice of another run with this key, and says whether that run is new. */
  note({ run, seen }: CardRecord | ReportRecord): boolean {
    if (seen.includes(this.#run)) this.#twinAt = this.#env.now()
    if (this.#others.includes(run)) return false
    this.#others = [...this.#others, run].slice(-MAX_OTHER_RUNS)
    return true
  }
}
