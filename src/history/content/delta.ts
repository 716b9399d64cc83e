// Where deltas meet the weights that they were made against.

import { WeightSyncError } from '../../errors.js'
import { canBeUndone, type Directed, decodeBlock } from '../../weights/codecs/block-codec.js'
import { timeSlicer } from '../../weights/pacing.js'
import type { Coding, Jobs } from '../../weights/patch/jobs.js'
import { Listing } from '../../weights/patch/listing.js'
import { unitBytes } from '../../weights/tensors/dtypes.js'
import { BLOCK_BYTES, type Block } from '../../weights/tensors/layout.js'
import {
  type BlockSource,
  type HeldSource,
  type Patch,
  type PatchVisitor,
  scanOf,
} from '../../weights/tensors/source.js'
import { checkUnaltered } from './checks.js'
import { type CodedRun, codedSpans, joined } from './coded-runs.js'
import type { DirectedEntries, Entries } from './payload.js'

const irreversible = (): Error =>
  new WeightSyncError('gone', 'A delta cannot be undone.', { details: { cannotBeUndone: true } })

export const cannotBeUndone = (error: unknown): boolean =>
  error instanceof WeightSyncError && error.details.cannotBeUndone === true

type RunVisitor = (jobs: Jobs, coded: CodedRun, read: () => Promise<Uint8Array>) => Promise<unknown>

/** A patch sees only the units that it changes. So exposed arrays are summed whole, each span just before its patch. */
function eachRun(source: HeldSource, deltas: readonly DirectedEntries[], coding: Coding, visit: RunVisitor) {
  const [{ layout, isExposed }, scan, breathe] = [source, scanOf(source), timeSlicer(coding)]
  const read = ({ tensor, offset, length }: Block): Promise<Uint8Array> => scan.read(tensor.name, offset, length)
  let summed = isExposed ? 0 : Infinity
  return coding.workers.run(layout.bytes, async (jobs) => {
    const sumUpTo = async (last: number): Promise<void> => {
      for (let span = layout.spans.at(summed); span && span.index <= last; span = layout.spans.at(++summed)) {
        const run = span
        await jobs.add({ kind: 'sum', bytes: await read(run) }, (sums) => checkUnaltered(source, run, sums))
        await breathe()
      }
    }
    const spans = codedSpans(layout, deltas)
    for await (const coded of source.scan || isExposed ? spans : joined(spans)) {
      await sumUpTo(coded.run.index)
      await visit(jobs, coded, () => read(coded.run))
      coding.onBytes?.(Math.floor((layout.bytes * coded.run.index) / layout.blocks.length), layout.bytes)
      await breathe()
    }
    await sumUpTo(Infinity)
    coding.onBytes?.(layout.bytes, layout.bytes)
  })
}

function addPatchJob(
  jobs: Jobs,
  { run, coded, bytes, most }: CodedRun,
  weights: { base: Uint8Array; isResult: boolean },
  use: (patch: Patch, added: BigUint64Array) => unknown,
): Promise<unknown> {
  const { dtype } = run.tensor
  return jobs.add({ kind: 'decodePatch', dtype, coded, bytes, most, ...weights }, ({ count, added }, output) =>
    count > 0 ? use(Listing.patchIn(output, most, unitBytes(dtype), count), added) : undefined,
  )
}

/** Adds to the sums of a run's blocks. */
export function addSums(sums: BigUint64Array, { index }: Block, added: BigUint64Array): void {
  for (let at = 0; at < added.length; at++) sums[index + at] += added[at]
}

/**
 * Hands `visit` the patches that the deltas come to, one after another, and gives the sums of the result. It reads only
 * what they change, and leaves the base as it is.
 */
export async function eachPatch(
  source: HeldSource,
  deltas: readonly DirectedEntries[],
  coding: Coding,
  visit: PatchVisitor,
): Promise<BigUint64Array> {
  const sums = source.blockSums.slice()
  await eachRun(source, deltas, coding, async (jobs, codedRun, read) => {
    const { run, coded, bytes, most } = codedRun
    if (!codedRun.canBeUndone) throw irreversible()
    const base = await read()
    if (most < Infinity)
      return addPatchJob(jobs, codedRun, { base, isResult: false }, (patch, added) => {
        addSums(sums, run, added)
        return visit(run, patch)
      })
    return jobs.add({ kind: 'decodeWhole', dtype: run.tensor.dtype, base, coded, bytes }, (made, values) => {
      sums.set(made, run.index)
      return visit(run, { values })
    })
  })
  return sums
}

/** The same for deltas that end in `result`, with no need of their base. A span that changes much gets no patch. */
export function eachPatchTo(
  result: HeldSource,
  deltas: readonly DirectedEntries[],
  coding: Coding,
  visit: (run: Block, patch: Patch | undefined) => unknown,
): Promise<unknown> {
  return eachRun(result, deltas, coding, async (jobs, coded, read) =>
    coded.most < Infinity
      ? addPatchJob(jobs, coded, { base: await read(), isResult: true }, (patch) => visit(coded.run, patch))
      : // An empty job keeps its place in the order.
        jobs.add({ kind: 'sum', bytes: new Uint8Array(0) }, () => visit(coded.run, undefined)),
  )
}

/** The weights that deltas make of their base, decoded as they are read. Call `finish` after the last block. */
export function withDeltas(
  base: BlockSource,
  deltas: readonly DirectedEntries<Entries>[],
): BlockSource & Pick<Entries, 'finish'> {
  const memory = new Uint8Array(Math.min(BLOCK_BYTES, base.layout.bytes))
  return {
    layout: base.layout,
    async readBlock(block) {
      const changes: Directed[] = []
      for (const { entries, isBack } of deltas) {
        const entry = await entries.take(block.index)
        if (entry && isBack && !canBeUndone(entry)) throw irreversible()
        if (entry) changes.push({ ...entry, isBack })
      }
      const before = await base.readBlock(block)
      if (changes.length === 0) return before
      memory.set(decodeBlock(block.tensor.dtype, before, ...changes))
      return memory.subarray(0, block.length)
    },
    async finish() {
      for (const { entries } of deltas) await entries.finish()
    },
  }
}
