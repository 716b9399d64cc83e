// Where deltas meet the weights that they were made against.

import { WeightSyncError } from '../../errors.js'
import { canBeUndone, countOfSteps, type Directed, decodeBlock, FEW, STEPS } from '../../weights/codecs/block-codec.js'
import { timeSlicer } from '../../weights/pacing.js'
import type { Coding, Jobs } from '../../weights/patch/jobs.js'
import { Listing } from '../../weights/patch/listing.js'
import { unitBytes } from '../../weights/tensors/dtypes.js'
import { BLOCK_BYTES, type Block, blocksIn, type Layout } from '../../weights/tensors/layout.js'
import {
  type BlockSource,
  type HeldSource,
  type Patch,
  type PatchVisitor,
  scanOf,
} from '../../weights/tensors/source.js'
import { checkUnaltered } from './checks.js'
import type { Entries, EntryCursor } from './payload.js'

/** The most that one job takes on, of weights that lie in arrays. */
export const RUN = { changes: 2 ** 18, bytes: 2 ** 30 }

/** A delta that is applied, or with `isBack` undone. */
export interface DirectedEntries<T extends Entries = EntryCursor> {
  entries: T
  isBack?: boolean
}

const irreversible = (): Error =>
  new WeightSyncError('gone', 'A delta cannot be undone.', { details: { cannotBeUndone: true } })

export const cannotBeUndone = (error: unknown): boolean =>
  error instanceof WeightSyncError && error.details.cannotBeUndone === true

/** The coded changes of whole spans. `most` bounds the changed units, and is Infinity unless they are few, and steps. */
interface CodedRun {
  run: Block
  coded: number[]
  bytes: Uint8Array
  most: number
  canBeUndone: boolean
}

/** Skips the spans that no delta changes. With `joins`, sparse spans of one tensor make one run. */
async function* codedRuns(layout: Layout, deltas: readonly DirectedEntries[], joins: boolean): AsyncIterable<CodedRun> {
  let memory = new Uint8Array(1024)
  let open: CodedRun | undefined
  const nextBlock = async (): Promise<number> => {
    let least = Infinity
    for (const { entries } of deltas) least = Math.min(least, await entries.peek())
    return least
  }
  for (let block = await nextBlock(), done = 0; Math.max(block, done) < layout.blocks.length; ) {
    const { tensor, offset } = layout.blocks.at(Math.max(block, done)) as Block
    const span = layout.spans.at(layout.spans.placeOf(tensor.name, offset)) as Block
    const start = open?.coded.at(-1) ?? 0
    const next = { coded: [] as number[], most: 0, canBeUndone: true }
    let end = start
    for (done = Math.max(done, span.index); block < span.index + blocksIn(span); block = await nextBlock()) {
      for (const { entries, isBack } of deltas) {
        const entry = await entries.take(Math.max(block, done))
        if (!entry) continue
        if (memory.length < end + entry.bytes.length) memory = Buffer.concat([memory], 2 * (end + entry.bytes.length))
        memory.set(entry.bytes, end)
        end += entry.bytes.length
        next.coded.push(block, entry.codec, isBack ? 1 : 0, end - start)
        next.most += entry.codec === STEPS ? countOfSteps(entry.bytes) : Infinity
        next.canBeUndone &&= !isBack || canBeUndone(entry)
      }
      done = block + 1
    }
    if (next.most * unitBytes(tensor.dtype) > span.length * FEW) next.most = Infinity
    const length = span.offset + span.length - (open?.run.offset ?? 0)
    if (open && (open.run.tensor !== tensor || open.most + next.most > RUN.changes || length > RUN.bytes)) {
      yield { ...open, bytes: memory.subarray(0, start) }
      memory.copyWithin(0, start, end)
      open = undefined
    }
    if (open) open.run = { ...open.run, length }
    else open = { run: span, coded: [], bytes: memory, most: 0, canBeUndone: next.canBeUndone }
    const [first, before] = [open.run.index, open.coded.at(-1) ?? 0]
    for (let at = 0; at < next.coded.length; at += 4)
      open.coded.push(next.coded[at] - first, next.coded[at + 1], next.coded[at + 2], before + next.coded[at + 3])
    open.most += next.most
    if (joins && open.most < RUN.changes) continue
    yield { ...open, bytes: memory.subarray(0, open.coded.at(-1)) }
    open = undefined
  }
  if (open) yield { ...open, bytes: memory.subarray(0, open.coded.at(-1)) }
  for (const { entries } of deltas) await entries.finish()
}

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
    for await (const coded of codedRuns(layout, deltas, !source.scan && !isExposed)) {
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
