// Whether a version can still be had, found by reading it, apart from what any node reports.
import type { VersionRef } from '../../src/node/api.js'
import type { Member } from './member.js'
import { type ModelPlan, roomToServe } from './plan.js'

/** What a node says of a version of which it finds no copy. */
export const NO_COPY = ['damaged', 'gone', 'unavailable']

/** It may have reclaimed the snapshot that a writer signed, and nobody takes a follower's word for another. */
export function isCramped(member: Member, models: readonly ModelPlan[]): boolean {
  const needed = roomToServe(models.filter(({ name }) => member.follows(name)))
  return member.hasBeenFull || (member.plan.options.maxDisk ?? Infinity) < needed
}

/** The names of those that have the version, with its files, in a form that others must accept. */
export async function suppliersOf(
  model: string,
  version: VersionRef,
  members: readonly Member[],
  models: readonly ModelPlan[],
): Promise<string[]> {
  const names: string[] = []
  for (const member of members) {
    const { node, name, flipped, hasOtherRole } = member
    const isTrusted = node?.role === 'writer' || (flipped.size === 0 && !isCramped(member, models))
    if (!node || !isTrusted || !member.follows(model) || (hasOtherRole && node.role !== 'writer')) continue
    const open = await node
      .model(model)
      .open(version)
      .catch(() => undefined)
    if (await open?.files().then(Boolean, () => false)) names.push(name)
    open?.release()
  }
  return names
}
