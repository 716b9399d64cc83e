// Sends a version as a patch stream: all of it, or what differs from the version that a client holds.
import { WeightSyncError } from '../../errors.js'
import type { OpenVersion } from '../../node/daemon-api.js'
import type { Block } from '../../weights/tensors/layout.js'
import { scanOf } from '../../weights/tensors/source.js'
import { bytesOf } from '../../weights/tensors/tensors.js'
import { toJson } from '../json.js'
import type { Call } from './call.js'
import { changesSince, offered } from './downloads.js'
import {
  encodeHeader,
  FRAME,
  type FrameHeader,
  MAX_PATCH_BYTES,
  MAX_RUN_BYTES,
  PATCHES,
  padded,
  patchBytes,
} from './frames.js'

const ZEROS = new Uint8Array(8)

export async function sendPatches(
  call: Call,
  opened: OpenVersion,
  { since, tree, whole = [] }: { since?: string; tree?: boolean; whole?: number[] },
): Promise<void> {
  const { version, source } = opened
  const tensors = offered(source.layout, tree)
  const numbers = new Map(tensors.map(({ name }, number) => [name, number]))
  const owners = tensors.filter(({ tiedTo }) => tiedTo === undefined)
  const changes = await changesSince(opened, since)
  if (changes && whole.some((number) => number >= tensors.length))
    throw new WeightSyncError('bad_argument', `\`whole\` must be below ${tensors.length}, the number of tensors.`)
  const asked = new Set(whole.map((number) => tensors[number]?.tiedTo ?? tensors[number]?.name))
  /** Those that have yet to go whole, the next one last. */
  const due = owners.filter(({ name }) => !changes || asked.has(name)).reverse()
  const { spans } = source.layout
  const scan = scanOf(source)

  await call.send({ 'content-type': PATCHES }, async (write) => {
    async function frame(header: Partial<FrameHeader>, ...parts: Uint8Array[]): Promise<void> {
      await write(encodeHeader(header))
      for (const part of parts) {
        await write(part)
        await write(ZEROS.subarray(0, padded(part.length) - part.length))
      }
    }
    async function sendSpans(runs: Iterable<Block>): Promise<void> {
      for (const { tensor, offset, length } of runs) {
        const header = { type: FRAME.whole, tensor: numbers.get(tensor.name), offset, length }
        await frame(header, await scan.read(tensor.name, offset, length))
      }
    }
    async function sendDue(until: number): Promise<void> {
      while (due.length > 0 && (numbers.get(due[due.length - 1].name) as number) <= until)
        await sendSpans(spans.of(due.pop()?.name as string))
    }

    const json = Buffer.from(toJson({ tensors, version, filesId: opened.filesId, complete: !changes }))
    await frame({ type: FRAME.tensors, length: json.length }, json)
    await changes?.(async ({ tensor, offset, length }, patch) => {
      const number = numbers.get(tensor.name)
      if (number === undefined || asked.has(tensor.name)) return
      await sendDue(number)
      const indices = patch?.indices
      if (!indices || length > MAX_RUN_BYTES || patchBytes(tensor, indices.length) > MAX_PATCH_BYTES) {
        const [first, last] = [offset, offset + length - 1].map((at) => spans.placeOf(tensor.name, at))
        return sendSpans(Array.from({ length: last - first + 1 }, (_, at) => spans.at(first + at) as Block))
      }
      const header = { type: FRAME.patch, tensor: number, offset, length, count: indices.length }
      await frame(header, bytesOf(indices), patch.values)
    })
    await sendDue(tensors.length)
    const all = await opened.sums()
    const sums = owners.map(({ name }) => source.layout.sumsOf(name, all))
    await frame({ type: FRAME.end, count: sums.reduce((count, { length }) => count + length, 0) })
    for (const each of sums) await write(bytesOf(each))
  })
}
