import { readdirSync } from 'node:fs'
import { expect, onTestFinished, test } from 'vitest'
import { openScratch } from '../../src/history/folder/volume.js'
import { Filing, filedBytes } from '../../src/history/working/filing.js'
import { WorkingFile } from '../../src/history/working/working-file.js'
import { sumBlocks } from '../../src/weights/codecs/checksum.js'
import { unitBytes } from '../../src/weights/tensors/dtypes.js'
import { BLOCK_BYTES, Layout, SPAN_BYTES, tensorBytes } from '../../src/weights/tensors/layout.js'
import { scratchDir, seeded } from '../support/nodes.js'

const LAYOUT = new Layout([
  { name: 'big', dtype: 'BF16', shape: [(SPAN_BYTES + BLOCK_BYTES + 10) / 2] },
  { name: 'empty', dtype: 'F32', shape: [0] },
  { name: 'odd', dtype: 'U8', shape: [1001] },
  { name: 'tied', dtype: 'U8', shape: [1001], tiedTo: 'odd' },
  { name: 'wide', dtype: 'F64', shape: [700] },
  { name: 'scalar', dtype: 'F32', shape: [] },
])

async function openFile(layout = LAYOUT) {
  const dir = scratchDir()
  const counts = { taken: 0, written: 0, isClosed: false }
  const allotment = {
    take: async (bytes) => {
      counts.taken += bytes
    },
    release: async () => {
      counts.isClosed = true
    },
  }
  const scratch = await openScratch(dir)
  onTestFinished(scratch.close)
  const write = (bytes, position) => {
    counts.written += bytes.length
    return scratch.write(bytes, position)
  }
  const file = await WorkingFile.open(filedBytes(layout), allotment, async () => ({ ...scratch, write }))
  return { dir, file, scratch, counts }
}

/** Stages a step in which each span changes as `shareOf` says. A share of 1 comes as new bytes. */
async function step(file, base, random, shareOf, layout = LAYOUT) {
  const filing = new Filing(file, base?.weights ?? layout)
  const arrays = new Map(
    layout.owners.map((spec) => [spec.name, base?.arrays.get(spec.name).slice() ?? new Uint8Array(tensorBytes(spec))]),
  )
  const sums = new BigUint64Array(layout.blocks.length)
  for (const block of layout.spans) {
    const bytes = arrays.get(block.tensor.name).subarray(block.offset, block.offset + block.length)
    const [width, share] = [unitBytes(block.tensor.dtype), base ? shareOf() : 1]
    const chosen = []
    for (let at = Math.floor(random() / share); at < block.length / width; at += 1 + Math.floor(random() / share))
      chosen.push(at)
    const values = Uint8Array.from({ length: chosen.length * width }, () => 256 * random())
    for (const [at, index] of chosen.entries()) bytes.set(values.subarray(at * width, (at + 1) * width), index * width)
    sums.set(sumBlocks(bytes), block.index)
    if (share === 1) await filing.put(block, { values: bytes })
    else if (chosen.length > 0) await filing.put(block, { indices: Uint32Array.from(chosen), values })
  }
  await filing.flush(sums)
  return { filing, arrays }
}

const finish = ({ filing, arrays }) => ({ weights: filing.finish(), arrays })
const isSame = (a, b) => Buffer.compare(a, b) === 0

test.each([1, 2])(
  'every version that is held reads as it was made, whatever came beside it (seed %i)',
  async (seed) => {
    const random = seeded(seed)
    const pick = (items) => items[Math.floor(random() * items.length)]
    const { file, counts, dir } = await openFile()
    const held = [finish(await step(file, undefined, random, undefined))]
    expect(readdirSync(dir)).toEqual([])
    for (let round = 0; round < 30; round++) {
      const shares = pick([[0], [1e-5], [0.01], [0.01], [0, 0.02], [0, 0.002, 1], [0.1]])
      const base = random() < 0.8 ? held.at(-1) : pick(held)
      const staged = await step(file, base, random, () => pick(shares))
      if (random() < 0.2) staged.filing.discard()
      else held.push(finish(staged))
      if (held.length > 3) held.splice(Math.floor(random() * 3), 1)[0].weights.release()
      const { weights, arrays } = pick(held)
      const scan = weights.scan()
      for (const { name, tiedTo } of LAYOUT.tensors) {
        const bytes = arrays.get(tiedTo ?? name)
        const [from, to] = [random(), random()].sort().map((share) => 8 * Math.floor((share * bytes.length) / 8))
        expect(isSame(await scan.read(name, 0, bytes.length), bytes)).toBe(true)
        expect(isSame(await scan.read(name, from, to - from), bytes.subarray(from, to))).toBe(true)
        expect(isSame(await weights.read(name, from, to - from), bytes.subarray(from, to))).toBe(true)
      }
    }
    for (const { weights } of held) weights.release()
    expect(counts.isClosed).toBe(true)
    await expect(held[0].weights.read('odd', 0, 8)).rejects.toMatchObject({ code: 'released' })
  },
)

test('sparse steps write a small part of the model, and the file stops growing', async () => {
  const layout = new Layout(Array.from({ length: 64 }, (_, at) => ({ name: `t${at}`, dtype: 'BF16', shape: [8192] })))
  const random = seeded(1)
  const { file, counts } = await openFile(layout)
  let live = finish(await step(file, undefined, random, undefined, layout))
  for (let round = 0; round < 30; round++) {
    counts.written = 0
    const next = finish(await step(file, live, random, () => 0.003, layout))
    live.weights.release()
    live = next
    expect(counts.written).toBeLessThan(layout.bytes * 0.4)
  }
  expect(counts.taken).toBeLessThan(layout.bytes * 1.55)
})

test('a flipped bit in a span or in its log is never handed out', async () => {
  const random = seeded(1)
  const { file, scratch } = await openFile()
  const { weights } = finish(await step(file, finish(await step(file, undefined, random)), random, () => 0.001))
  for (const [position, read] of [
    [SPAN_BYTES + 40, () => weights.read('big', 0, SPAN_BYTES)],
    [5, () => weights.scan().read('big', 0, 8)],
  ]) {
    const byte = new Uint8Array(1)
    await scratch.read(byte, position)
    await read()
    await scratch.write(Uint8Array.of(byte[0] ^ 1), position)
    await expect(read()).rejects.toMatchObject({ code: 'damaged', message: expect.stringMatching(/"big".*disk/) })
    await scratch.write(byte, position)
  }
})
