import fc from 'fast-check'
import { expect, onTestFinished, test } from 'vitest'
import { ThreadPool } from '../../dist/src/node/runtime/thread-pool.js'
import { encodeBlock } from '../../src/weights/codecs/block-codec.js'
import { doBatch } from '../../src/weights/patch/batch.js'
import { BatchingWorkers } from '../../src/weights/patch/batching-workers.js'
import { INLINE_WORKERS } from '../../src/weights/patch/jobs.js'
import { eachStretch } from '../../src/weights/patch/span-codec.js'
import { writeBlock } from '../../src/weights/patch/weights.js'
import { unitBytes } from '../../src/weights/tensors/dtypes.js'
import { BLOCK_BYTES } from '../../src/weights/tensors/layout.js'
import { noise } from './codec-samples.js'

const NOISE = noise(5 * BLOCK_BYTES, 1)
/** Bytes between two changes: none, few, many, and a block of new noise. */
const STRIDES = [Infinity, 4099, 301, 7, 1]

const spans = fc.record({
  dtype: fc.constantFrom('U8', 'BF16', 'F32', 'F64'),
  strides: fc.array(fc.constantFrom(...STRIDES), { minLength: 1, maxLength: 4 }),
  lastUnits: fc.integer({ min: 1, max: 3000 }),
  isShared: fc.boolean(),
})

function makeSpan({ dtype, strides, lastUnits, isShared }) {
  const length = (strides.length - 1) * BLOCK_BYTES + lastUnits * unitBytes(dtype)
  const [base, next] = [0, 1].map(() => new Uint8Array(new (isShared ? SharedArrayBuffer : ArrayBuffer)(length)))
  for (const bytes of [base, next]) bytes.set(NOISE.subarray(0, length))
  for (const [block, stride] of strides.entries()) {
    const end = stride === Infinity ? 0 : Math.min(length, (block + 1) * BLOCK_BYTES)
    for (let at = block * BLOCK_BYTES; at < end; at += stride) next[at] = stride === 1 ? NOISE[at + 999] : next[at] + 1
  }
  return { dtype, base, next }
}

/** What the changes make of the base. */
async function applied({ dtype, base }, change, bytes) {
  const result = new Uint8Array(base)
  const span = { index: 0, tensor: { dtype }, offset: 0, length: base.length }
  await eachStretch(span, change, bytes, (run, _, each) => each !== 'unchanged' && writeBlock(result, run, each))
  return result
}

function threads(count) {
  const pool = new ThreadPool(count)
  onTestFinished(() => pool.close())
  return pool.host().codec
}

const later = (request) => new Promise((resolve) => setImmediate(() => resolve(doBatch(request, () => {}))))
const batching = (options = {}) =>
  new BatchingWorkers({
    send: later,
    batchBytes: 5 * BLOCK_BYTES,
    window: 2,
    leastBytes: 0,
    leastJobBytes: 64,
    ...options,
  })

test.each([
  ['inline', () => INLINE_WORKERS],
  ['in batches that some jobs do not fit', batching],
  ['on three threads', () => threads(3)],
])('spans are coded as their blocks are, and decode to their weights: %s', async (_, make) => {
  const workers = make()
  const property = fc.asyncProperty(fc.array(spans, { minLength: 1, maxLength: 5 }), async (drawn) => {
    const done = []
    await workers.run(Infinity, async (jobs) => {
      for (const span of drawn.map(makeSpan)) {
        await jobs.add(
          { kind: 'encode', bytes: span.next, base: span.base, dtype: span.dtype },
          async (encoded, parts) => {
            expect(Buffer.compare(await applied(span, encoded, parts.input), span.next)).toBe(0)
            done.push({
              ...span,
              encoded,
              bytes: new Uint8Array(parts.output.subarray(0, encoded.coded.at(-1)?.end ?? 0)),
            })
          },
        )
      }
    })
    expect(done.map(({ dtype }) => dtype)).toEqual(drawn.map(({ dtype }) => dtype))
    await workers.run(Infinity, async (jobs) => {
      for (const { dtype, base, next, encoded, bytes } of done) {
        const blocks = encoded.hashes.map((_, at) =>
          encodeBlock(dtype, ...[base, next].map((each) => each.subarray(at * BLOCK_BYTES, (at + 1) * BLOCK_BYTES))),
        )
        expect(encoded.hashes).toEqual(blocks.map(({ hash }) => hash))
        expect(Buffer.compare(bytes, Buffer.concat(blocks.map((block) => block.bytes)))).toBe(0)
        await jobs.add(
          { kind: 'decode', bytes, base, dtype, coded: encoded.coded, rehash: true },
          async (change, parts) => {
            expect(change.hashes).toEqual(encoded.hashes)
            expect(Buffer.compare(await applied({ dtype, base }, change, parts.output), next)).toBe(0)
          },
        )
      }
    })
  })
  await fc.assert(property, { seed: 15, numRuns: 20 })
})

test("a job's error keeps its code and its place in the order, and the codec goes on", async () => {
  const workers = threads(2)
  const base = NOISE.subarray(0, 1000)
  const bad = {
    kind: 'decode',
    bytes: base.subarray(0, 9),
    base,
    dtype: 'F32',
    coded: [{ block: 0, workers: 1, start: 0, end: 9 }],
  }
  for (let round = 0; round < 12; round++) {
    const used = []
    const run = workers.run(Infinity, async (jobs) => {
      for (const [at, job] of [{ kind: 'hash', bytes: base }, bad, { kind: 'hash', bytes: base }].entries())
        await jobs.add(job, () => used.push(at))
    })
    await expect(run).rejects.toMatchObject({ code: 'malformed' })
    expect(used).toEqual([0])
  }
})

test('a run has no more batches out than its window, and one that stands still holds up no other', async () => {
  const out = { now: 0, most: 0 }
  const send = (request) => {
    out.most = Math.max(out.most, ++out.now)
    return later(request).finally(() => out.now--)
  }
  const workers = batching({ send })
  const job = { kind: 'hash', bytes: NOISE.subarray(0, 3 * BLOCK_BYTES) }
  const nested = (depth) =>
    workers.run(Infinity, async (jobs) => {
      for (let count = 0; count < 4; count++) await jobs.add(job, () => count === 0 && depth > 0 && nested(depth - 1))
    })
  await nested(0)
  expect(out.most).toBe(2)
  await nested(5)
  expect(out.now).toBe(0)
})
