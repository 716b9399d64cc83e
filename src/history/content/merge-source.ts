// A merge as a stream of blocks, for the writer that makes it and for whoever checks it.

import { createHash } from 'node:crypto'
import type { Entry } from '../../framing/entries.js'
import { encodeBlock, UNCHANGED } from '../../weights/codecs/block-codec.js'
import { decodeMeanOfTopK, encodeMeanOfTopK, MEAN_OF_TOP_K } from '../../weights/codecs/top-k.js'
import { averagedAs } from '../../weights/merge/block.js'
import { type Carry, isNarrow } from '../../weights/merge/carry.js'
import { excludedOwners, type MergeStrategy, mergeBlock, type Vote } from '../../weights/merge/merge.js'
import { mergeUnits, touchedBy } from '../../weights/merge/sparse.js'
import { unitBytes } from '../../weights/tensors/dtypes.js'
import type { Block } from '../../weights/tensors/layout.js'
import type { BlockSource, VersionSource } from '../../weights/tensors/source.js'
import { bytesOf } from '../../weights/tensors/tensors.js'
import type { ContributionRecord, Merge, PieceRef } from '../records/model-records.js'
import { idOf, sortBy } from '../records/record.js'
import { buffersOf, type Marked } from './buffer-marks.js'
import { entryOfPlanes, hasAny, joinPlanes, type Planes, takePlanes } from './carried.js'
import { TOP_K, voteOf } from './contribution.js'
import type { EntryWriter } from './entry-writer.js'
import { EntryCursor, type PieceReader } from './payload.js'

/** A contribution, with the weights that it started from. They have the head's layout. */
export interface BasedContribution {
  record: ContributionRecord
  base: VersionSource
  /** By default 0. */
  staleness?: number
}

export interface Carrying extends Pick<Merge, 'staleWeight' | 'outer'>, Marked {
  /** Only to repeat a merge of format 1. */
  roundsToNearest?: boolean
  /** The state to begin with. */
  from: readonly PieceRef[]
  /** Takes the state that the merge leaves. */
  state?: EntryWriter
  /** Takes the version's delta, in which a block may be the mean of its contributions' steps. */
  delta?: EntryWriter
}

export interface MergeSource extends BlockSource {
  /** Complete once every block has been read. `state` is the hash of what it leaves, if it leaves anything. */
  totals(): { mergedElements: number; norm: number; state: string | undefined }
}

/** By multiplying, because the language does not promise that `**` gives the same bits everywhere. */
function weightOf({ record, staleness = 0 }: BasedContribution, staleWeight: number): number {
  let weight = record.samples
  for (let behind = 0; behind < staleness; behind++) weight *= staleWeight
  return Math.max(weight, Number.MIN_VALUE)
}

/** The shortest entry that gives exactly `merged`. */
function shortestEntry(
  { index, tensor: { dtype } }: Block,
  current: Uint8Array,
  merged: Uint8Array,
  votes: { weight: number; entry: Entry | undefined }[],
  everyone: boolean,
): Entry {
  const { codec, bytes } = encodeBlock(dtype, current, merged)
  if (votes.every(({ entry }) => !entry || entry.codec === TOP_K)) {
    const layers = votes.map(({ weight, entry }) => ({ weight, steps: entry?.bytes ?? new Uint8Array(0) }))
    const mean = encodeMeanOfTopK(layers, everyone)
    if (mean.length < bytes.length && Buffer.compare(decodeMeanOfTopK(dtype, current, mean), merged) === 0)
      return { block: index, codec: MEAN_OF_TOP_K, bytes: mean }
  }
  return { block: index, codec, bytes }
}

/** It keeps one piece of each contribution and of the state, and no more. */
export function mergeSource(
  head: VersionSource,
  contributions: readonly BasedContribution[],
  rule: { strategy: MergeStrategy; trim: number; exclude: readonly string[] },
  read: PieceReader,
  carrying?: Carrying,
): MergeSource {
  const voters = sortBy(contributions, ({ record }) => idOf(record)).map((based) => ({
    base: based.base,
    weight: weightOf(based, carrying?.staleWeight ?? 1),
    cursor: new EntryCursor(based.record.pieces, read, 0),
  }))
  const excluded = excludedOwners(head.layout, rule.exclude)
  const buffers = excludedOwners(head.layout, carrying?.outer?.buffers ?? [])
  const marked = buffersOf(head.layout, carrying ?? {})
  const carried = new EntryCursor(carrying?.from ?? [], read, 0)
  const stateHash = createHash('sha256')
  let hasState = false
  let mergedElements = 0
  let sumSquares = 0

  async function carryOf({ index, tensor: { name, dtype }, length }: Block): Promise<Carry & { planes: Planes }> {
    const float = averagedAs(dtype)
    if (!carrying || !float) return { planes: {} }
    const outer = buffers.has(name) || marked.has(name) || excluded.has(name) ? null : carrying.outer
    const wanted = { remainder: isNarrow(dtype), velocity: !!outer?.momentum }
    const planes = await takePlanes(carried, index, length / unitBytes(float), wanted)
    const { remainder, velocity } = planes
    return {
      planes,
      ...(outer && { outer: { ...outer, velocity } }),
      ...(remainder &&
        isNarrow(dtype) &&
        !carrying.roundsToNearest && { rounding: { dtype, remainder, block: index } }),
    }
  }

  async function leave(block: number, planes: Planes): Promise<void> {
    const left = joinPlanes(planes)
    if (!left) return
    hasState = true
    stateHash.update(`${block} ${left.codec}\n`).update(bytesOf(left.values))
    await carrying?.state?.add(entryOfPlanes(block, left))
  }

  async function merge(
    block: Block,
    current: Uint8Array,
    entries: (Entry | undefined)[],
    carry: Carry,
  ): Promise<Uint8Array> {
    const { name, dtype } = block.tensor
    const isAbsolute = marked.has(name)
    const starts = new Map([[head, current]])
    for (const { base } of voters) if (!starts.has(base)) starts.set(base, await base.readBlock(block))
    // Votes are decoded one at a time, so that memory does not grow with their number.
    function* votes(): Iterable<Vote> {
      for (const [index, { weight, base }] of voters.entries()) {
        const from = starts.get(base) as Uint8Array
        yield { ...voteOf(dtype, from, entries[index]), weight, isAbsolute, base: base === head ? undefined : from }
      }
    }
    const given = entries.filter((entry) => entry !== undefined)
    const touched = carry.outer?.velocity ? undefined : touchedBy(dtype, block.length, given)
    const merged = touched
      ? mergeUnits(touched, dtype, current, votes(), rule, carry)
      : mergeBlock(dtype, current, votes(), rule, carry)
    mergedElements += merged.mergedElements
    sumSquares += merged.sumSquares
    if (carrying?.delta) {
      const cast = voters.map(({ weight }, index) => ({ weight, entry: entries[index] }))
      const entry = shortestEntry(block, current, merged.bytes, cast, rule.strategy === 'fedavg')
      if (entry.codec !== UNCHANGED) await carrying.delta.add(entry)
    }
    return merged.bytes
  }

  return {
    layout: head.layout,
    totals: () => ({
      mergedElements,
      norm: Math.min(Number.MAX_VALUE, Math.sqrt(sumSquares)),
      state: hasState ? stateHash.copy().digest('hex') : undefined,
    }),
    async readBlock(block) {
      const current = await head.readBlock(block)
      const entries: (Entry | undefined)[] = []
      for (const { cursor } of voters) entries.push(await cursor.take(block.index))
      const { planes, ...carry } = await carryOf(block)
      const moves = entries.some(Boolean) || (planes.velocity && hasAny(planes.velocity))
      const bytes = moves && !excluded.has(block.tensor.name) ? await merge(block, current, entries, carry) : current
      await leave(block.index, planes)
      return bytes
    },
  }
}
