import { raceSignal } from 'race-signal'
import type { Clock } from '../../clock.js'
import { printable, toWeightSyncError, WeightSyncError } from '../../errors.js'
import { withSignals } from '../runtime/waiting.js'
import type { Archive } from './archive.js'
import type { Errand } from './errand.js'

export const DEFAULT_LAST_COPY_MS = 600_000
/** With nothing known to be owed, it only checks that the archive still has all. */
const CHECK_MS = 10_000

/** Finishes a writer's copies when it stops. Throws if the archive still lacks a head or a decision. */
export async function lastCopy(clock: Clock, archive: Archive, errands: Errand[], mostMs: number): Promise<void> {
  const isOwed = (): boolean => errands.some((errand) => errand.isOwed)
  const ms = isOwed() ? mostMs : Math.min(mostMs, CHECK_MS)
  const late = (): Error => new WeightSyncError('timeout', `It took over ${ms / 1000} s. Raise --archive-timeout.`)
  const finish = async (signal: AbortSignal): Promise<unknown> => {
    const ends = await raceSignal(Promise.allSettled(errands.map((errand) => errand.finish(signal))), signal)
    return ends.find((end) => end.status === 'rejected')?.reason
  }
  const cause = await withSignals([], finish, { clock, ms, error: late }).catch((error: unknown) => error)
  if (!cause || !isOwed()) return
  if (ms < mostMs) return lastCopy(clock, archive, errands, mostMs - ms)
  const { code, message } = toWeightSyncError(cause)
  const what = `This node has stopped before its archive ${printable(archive.objects.location)} had all of its versions and decisions.`
  throw new WeightSyncError(code, `${what} ${message} A writer that has them finishes the copy when it runs.`, {
    cause,
  })
}
