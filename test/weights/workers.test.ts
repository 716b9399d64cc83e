import fc from 'fast-check'
import { expect, onTestFinished, test } from 'vitest'
import { ThreadPool } from '../../dist/src/node/runtime/thread-pool.js'
import { eachPatch, eachPatchTo } from '../../src/history/content/delta.js'
import { EntryCursor } from '../../src/history/content/payload.js'
import { writeDelta } from '../../src/history/content/write-payload.js'
import { sumBlocks } from '../../src/weights/codecs/checksum.js'
import { realPacing } from '../../src/weights/pacing.js'
import { doBatch } from '../../src/weights/patch/batch.js'
import { BatchingWorkers } from '../../src/weights/patch/batching-workers.js'
import { INLINE_WORKERS } from '../../src/weights/patch/jobs.js'
import { runIn, sourceOfWeights, writeRun } from '../../src/weights/patch/weights.js'
import { unitBytes } from '../../src/weights/tensors/dtypes.js'
import { BLOCK_BYTES, Layout, SPAN_BYTES } from '../../src/weights/tensors/layout.js'
import { blocksOf } from '../../src/weights/tensors/source.js'
import { noise } from './codec-samples.js'

const NOISE = noise(2 * SPAN_BYTES + 2 * BLOCK_BYTES, 1)
/** Bytes between two changes: none, few, many, and new noise. */
const STRIDES = [Infinity, 40_009, 301, 301, 7, 1]

/** Three versions of a model. */
const histories = fc.record({
  tensors: fc.array(
    fc.record({
      dtype: fc.constantFrom('U8', 'BF16', 'F32', 'F64'),
      blocks: fc.constantFrom(0, 0, 1, 9, 16),
      lastUnits: fc.integer({ min: 0, max: 3000 }),
      strides: fc.array(fc.constantFrom(...STRIDES), { minLength: 4, maxLength: 4 }),
    }),
    { minLength: 1, maxLength: 3 },
  ),
  isShared: fc.boolean(),
})

function weightsOf(layout, bytesOf, isShared) {
  const arrays = new Map()
  for (const [at, { name }] of layout.tensors.entries()) {
    const { length } = layout.runOf(name)
    arrays.set(name, new Uint8Array(new (isShared ? SharedArrayBuffer : ArrayBuffer)(length)))
    arrays.get(name).set(bytesOf(at, length))
  }
  return { layout, arrays, blockSums: BigUint64Array.from([...arrays.values()].flatMap((all) => [...sumBlocks(all)])) }
}

const copyOf = ({ layout, arrays }) => weightsOf(layout, (at) => arrays.get(`t${at}`), false)
const isSame = (a, b) => [...a.arrays].every(([name, bytes]) => Buffer.compare(bytes, b.arrays.get(name)) === 0)

function makeVersions({ tensors, isShared }) {
  const layout = new Layout(
    tensors.map(({ dtype, blocks, lastUnits }, at) => ({
      ...{ name: `t${at}`, dtype },
      shape: [(blocks * BLOCK_BYTES) / unitBytes(dtype) + lastUnits],
    })),
  )
  const versions = [weightsOf(layout, (_, length) => NOISE.subarray(0, length), isShared)]
  for (const step of [0, 1]) {
    const next = (at, length) => {
      const bytes = new Uint8Array(versions[step].arrays.get(`t${at}`))
      for (let start = 0; start < length; start += SPAN_BYTES) {
        const stride = tensors[at].strides[2 * step + ((start / SPAN_BYTES) % 2)]
        const end = stride === Infinity ? 0 : Math.min(length, start + SPAN_BYTES)
        // The second step takes back some of the first.
        for (let i = start; i < end; i += stride)
          bytes[i] = stride === 1 ? NOISE[i + 999 + step] : bytes[i] + (step && i % 3 ? -1 : 1)
      }
      return bytes
    }
    versions.push(weightsOf(layout, next, isShared))
  }
  return versions
}

/** Each tensor as one patch, which also lists some units that keep their value. */
function asPatches(base, next) {
  const patch = async (name) => {
    const { tensor, length } = base.layout.runOf(name)
    const [width, before, after] = [unitBytes(tensor.dtype), base.arrays.get(name), next.arrays.get(name)]
    const indices = []
    for (let at = 0; at < length; at++) {
      const index = Math.floor(at / width)
      if ((before[at] !== after[at] || at % 5003 === 0) && indices.at(-1) !== index) indices.push(index)
    }
    const values = new Uint8Array(indices.length * width).map(
      (_, at) => after[indices[Math.floor(at / width)] * width + (at % width)],
    )
    return { length, indices: Uint32Array.from(indices), values }
  }
  return blocksOf({ layout: base.layout, patch })
}

async function deltaOf(base, source, coding) {
  const stored = new Map()
  const add = async (bytes, hash) => stored.set(hash, new Uint8Array(bytes)) && { hash, size: bytes.length }
  const result = copyOf(base)
  const written = await writeDelta(sourceOfWeights(base), source, { add }, coding, (...run) => writeRun(result, ...run))
  return { ...written, result, entries: () => new EntryCursor(written.pieces, async ({ hash }) => stored.get(hash)) }
}

function threads(count) {
  const pool = new ThreadPool(count)
  onTestFinished(() => pool.close())
  const { workers } = pool.host()
  // A small model would not go to the threads.
  return { run: (_, work) => workers.run(Infinity, work) }
}

const later = (request) => new Promise((resolve) => setImmediate(() => resolve(doBatch(request))))
const batching = (options = {}) =>
  new BatchingWorkers({
    send: later,
    batchBytes: 5 * BLOCK_BYTES,
    window: 2,
    leastBytes: 0,
    leastJobBytes: 64,
    leastDigestBytes: 0,
    ...options,
  })

test.each([
  ['inline', () => INLINE_WORKERS],
  ['in batches that some jobs do not fit', batching],
  ['on three threads', () => threads(3)],
])('whole weights and patches give the same delta, which adds up and can be undone: %s', async (_, make) => {
  const coding = { ...realPacing(), workers: make() }
  const property = fc.asyncProperty(histories, async (drawn) => {
    const versions = makeVersions(drawn)
    const deltas = []
    for (const [base, next] of [versions.slice(0, 2), versions.slice(1)]) {
      const delta = await deltaOf(base, sourceOfWeights(next), coding)
      const patched = await deltaOf(base, asPatches(base, next), coding)
      expect(patched.pieces).toEqual(delta.pieces)
      for (const { result, blockSums } of [delta, patched])
        expect([isSame(result, next), blockSums]).toEqual([true, next.blockSums])
      deltas.push(delta)
    }
    for (const [from, to] of [
      [0, 1],
      [0, 2],
      [2, 0],
    ]) {
      const isBack = to < from
      const way = () =>
        (isBack ? deltas.toReversed() : deltas.slice(from, to)).map(({ entries }) => ({ entries: entries(), isBack }))
      const [moved, client] = [copyOf(versions[from]), copyOf(versions[from])]
      const sums = await eachPatch(sourceOfWeights(versions[from]), way(), coding, (...run) =>
        writeRun(moved, ...run),
      ).catch((error) => error)
      // Only a large block of floats, most of which changes, is coded so that it cannot be undone.
      if (isBack && sums.details?.cannotBeUndone)
        expect(drawn.tensors.some(({ blocks, strides }) => blocks > 0 && strides.some((stride) => stride < 8))).toBe(
          true,
        )
      else expect([isSame(moved, versions[to]), sums]).toEqual([true, versions[to].blockSums])
      await eachPatchTo(sourceOfWeights(versions[to]), way(), coding, (run, patch) =>
        writeRun(client, run, patch ?? { values: runIn(versions[to], run) }),
      )
      expect(isSame(client, versions[to])).toBe(true)
    }
  })
  await fc.assert(property, { seed: 15, numRuns: 12, endOnFailure: true })
})

test.each([
  ['descend', [5, 4]],
  ['repeat', [4, 4]],
  ['pass the end', [3, 100]],
])('a patch whose indices %s is refused', async (_, indices) => {
  const base = weightsOf(new Layout([{ name: 't0', dtype: 'U8', shape: [100] }]), () => [], false)
  const patch = async () => ({ length: 100, indices: Uint32Array.from(indices), values: Uint8Array.of(1, 2) })
  const writing = deltaOf(base, blocksOf({ layout: base.layout, patch }), { ...realPacing(), workers: INLINE_WORKERS })
  await expect(writing).rejects.toMatchObject({ code: 'malformed' })
})

test("a job's error keeps its code and its place in the order, and the workers go on", async () => {
  const workers = threads(2)
  const base = NOISE.subarray(0, 100_000)
  const bad = { kind: 'decodeWhole', bytes: base.subarray(0, 9), base, dtype: 'F32', coded: [0, 1, 0, 9] }
  for (let round = 0; round < 12; round++) {
    const used = []
    const run = workers.run(Infinity, async (jobs) => {
      for (const [at, job] of [{ kind: 'sum', bytes: base }, bad, { kind: 'sum', bytes: base }].entries())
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
  const job = { kind: 'sum', bytes: NOISE.subarray(0, 3 * BLOCK_BYTES) }
  const nested = (depth) =>
    workers.run(Infinity, async (jobs) => {
      for (let count = 0; count < 4; count++) await jobs.add(job, () => count === 0 && depth > 0 && nested(depth - 1))
    })
  await nested(0)
  expect(out.most).toBe(2)
  await nested(5)
  expect(out.now).toBe(0)
})
