// What takes a client from the version that it has to one that is open.
import { hasCode } from '../../errors.js'
import { eachPatchTo } from '../../history/content/delta.js'
import { entriesAlong } from '../../history/content/replay.js'
import { idOf } from '../../history/records/record.js'
import type { Coding } from '../../weights/patch/jobs.js'
import { blocksIn } from '../../weights/tensors/layout.js'
import type { Patch } from '../../weights/tensors/source.js'
import type { Changes } from '../daemon-api.js'
import type { Loaded } from './holder.js'
import type { StoredVersions } from './stored-versions.js'

function fromZero(patch: Patch | undefined): Patch | undefined {
  const { indices, origin, values } = patch ?? {}
  return origin && values ? { indices: indices?.map((index) => index - origin), values } : patch
}

/** From the holder's own patches if it is one step behind, and else from the stored deltas. */
export function changesSince(
  id: string,
  { version, source, step }: Loaded,
  stored: StoredVersions,
  coding: Coding,
): Changes | undefined {
  if (id === idOf(version)) return async () => {}
  if (id === step?.from)
    return async (visit) => {
      for (const { run, patch } of step.runs) await visit(run, fromZero(patch))
    }
  const path = stored.path(id, version)
  if (!path) return undefined
  return async (visit) => {
    let [done, isVisiting] = [0, false]
    const noting: typeof visit = async (run, patch) => {
      isVisiting = true
      await visit(run, patch)
      isVisiting = false
      done = run.index + blocksIn(run)
    }
    try {
      await stored.onPath(path, coding.signal, (read) =>
        eachPatchTo(source, entriesAlong(version, path, read), coding, noting),
      )
    } catch (error) {
      // Whole spans can stand in for a delta that is lost, but not for a run that the visitor has failed with.
      if (isVisiting || !hasCode(error, 'damaged', 'over_budget')) throw error
      for (const span of source.layout.spans) if (span.index >= done) await visit(span, undefined)
    }
  }
}
