// Groups the entries of one or more deltas by where they fall in the model, as jobs take them.
import { canBeUndone, countOfSteps, FEW, STEPS } from '../../weights/codecs/block-codec.js'
import { unitBytes } from '../../weights/tensors/dtypes.js'
import { type Block, blocksIn, type Layout } from '../../weights/tensors/layout.js'
import type { DirectedEntries } from './payload.js'

/** The most that one job takes on, of weights that lie in arrays. */
export const RUN = { changes: 2 ** 18, bytes: 2 ** 30 }

/** The coded changes of whole spans. Its bytes last until the next is asked for. */
export interface CodedRun {
  run: Block
  /** Four numbers for each change, as weights/patch/decode.ts reads them. */
  coded: number[]
  bytes: Uint8Array
  /** It bounds the changed units, and is Infinity unless they are few, and steps. */
  most: number
  canBeUndone: boolean
}

const emptyRun = (run: Block, last: CodedRun | undefined): CodedRun => ({
  ...{ run, coded: [], most: 0, canBeUndone: true },
  bytes: new Uint8Array(last?.bytes.buffer ?? new ArrayBuffer(1024), 0, 0),
})

/** Gives where the bytes begin in the run's. */
function append(run: CodedRun, bytes: Uint8Array): number {
  const [start, end] = [run.bytes.length, run.bytes.length + bytes.length]
  const isFull = run.bytes.buffer.byteLength < end
  const memory = new Uint8Array(isFull ? new ArrayBuffer(2 * end) : run.bytes.buffer, 0, end)
  if (isFull) memory.set(run.bytes)
  memory.set(bytes, start)
  run.bytes = memory
  return start
}

/** Skips the spans that no delta changes. */
export async function* codedSpans(layout: Layout, deltas: readonly DirectedEntries[]): AsyncIterable<CodedRun> {
  /** An entry that is out of order gets the block that is due instead, and so fails when it is taken. */
  const firstFrom = async (due: number): Promise<number> => {
    let least = Infinity
    for (const { entries } of deltas) least = Math.min(least, await entries.peek())
    return Math.max(least, due)
  }
  let open: CodedRun | undefined
  for (let block = await firstFrom(0); block < layout.blocks.length; ) {
    const { tensor, offset } = layout.blocks.at(block) as Block
    const span = layout.spans.at(layout.spans.placeOf(tensor.name, offset)) as Block
    open = emptyRun(span, open)
    for (; block < span.index + blocksIn(span); block = await firstFrom(block + 1)) {
      for (const { entries, isBack } of deltas) {
        const entry = await entries.take(block)
        if (!entry) continue
        append(open, entry.bytes)
        open.coded.push(block - span.index, entry.codec, isBack ? 1 : 0, open.bytes.length)
        open.most += entry.codec === STEPS ? countOfSteps(entry.bytes) : Infinity
        open.canBeUndone &&= !isBack || canBeUndone(entry)
      }
    }
    if (open.most * unitBytes(tensor.dtype) > span.length * FEW) open.most = Infinity
    yield open
  }
  for (const { entries } of deltas) await entries.finish()
}

/** Makes one run of the sparse spans of a tensor, as far as a job can take them. */
export async function* joined(spans: AsyncIterable<CodedRun>): AsyncIterable<CodedRun> {
  let open: CodedRun | undefined
  let last: CodedRun | undefined
  for await (const next of spans) {
    const { run: span, coded, most } = next
    const lengthFrom = ({ run }: CodedRun): number => span.offset + span.length - run.offset
    if (open && (open.run.tensor !== span.tensor || open.most + most > RUN.changes || lengthFrom(open) > RUN.bytes)) {
      yield open
      ;[last, open] = [open, undefined]
    }
    if (most >= RUN.changes) {
      yield next
      continue
    }
    open ??= emptyRun(span, last)
    const [first, start] = [span.index - open.run.index, append(open, next.bytes)]
    for (let at = 0; at < coded.length; at += 4)
      open.coded.push(first + coded[at], coded[at + 1], coded[at + 2], start + coded[at + 3])
    open.run = { ...open.run, length: lengthFrom(open) }
    open.most += most
  }
  if (open) yield open
}
