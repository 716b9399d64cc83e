import { raceSignal } from 'race-signal'
import type { Clock } from '../../clock.js'
import { printable, toWeightSyncError, WeightSyncError } from '../../errors.js'
import { sharedController, withSignals } from '../runtime/waiting.js'
import type { Archive } from './archive.js'
import type { Errand } from './errand.js'

export const DEFAULT_LAST_COPY_MS = 600_000
/** It gives up once nothing has been written for so long. With nothing owed it only checks, and for less. */
const STILL_MS = { owed: 20_000, checking: 5000 }

/** Finishes a writer's copies when it stops. Throws if the archive still lacks a head or a decision. */
export async function lastCopy(clock: Clock, archive: Archive, errands: Errand[], ms: number): Promise<void> {
  const isOwed = (): boolean => errands.some((errand) => errand.isOwed)
  const [still, began] = [sharedController(), clock.now()]
  const watch = (): void => {
    const stillMs = clock.now() - Math.max(began, archive.objects.putAt)
    if (stillMs < STILL_MS[isOwed() ? 'owed' : 'checking']) cancel = clock.after(250, watch)
    else still.abort(new WeightSyncError('stalled', `It took nothing for ${Math.round(stillMs / 1000)} s.`))
  }
  let cancel = clock.after(250, watch)
  const late = (): Error => new WeightSyncError('timeout', `It took over ${ms / 1000} s. Raise --archive-timeout.`)
  const finish = async (signal: AbortSignal): Promise<unknown> => {
    const ends = await raceSignal(Promise.allSettled(errands.map((errand) => errand.finish(signal))), signal)
    return ends.find((end) => end.status === 'rejected')?.reason
  }
  const cause = await withSignals([still.signal], finish, { clock, ms, error: late }).catch((error: unknown) => error)
  cancel()
  if (!cause || !isOwed()) return
  const { code, message } = archive.status().problem ?? toWeightSyncError(cause)
  const what = `This node has stopped before its archive ${printable(archive.objects.location)} had all of its versions and decisions.`
  throw new WeightSyncError(code, `${what} ${message} A writer that has them finishes the copy when it runs.`, {
    cause,
  })
}
