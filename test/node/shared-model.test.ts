import { once } from 'node:events'
import { Worker } from 'node:worker_threads'
import { expect, onTestFinished, test } from 'vitest'
import { openSharedModel } from '../../src/index.js'
import { bitsOf, f32, joinNode, liveBits, nextEvent, nudge, randomModel, startNode } from '../support/nodes.js'

/** A thread cannot load TypeScript, so it uses the build. */
const BUILT = new URL('../../dist/src/index.js', import.meta.url).href

/** Runs `work(model, parentPort, data)` in a thread. Only its source gets there. */
function startWorker(model, work, data = undefined) {
  const port = model.share()
  const source = `
    const { parentPort, workerData } = require('node:worker_threads')
    import(${JSON.stringify(BUILT)}).then(({ openSharedModel }) =>
      (${work})(openSharedModel(workerData.port), parentPort, workerData.data))`
  const worker = new Worker(source, { eval: true, workerData: { port, data }, transferList: [port] })
  onTestFinished(async () => void (await worker.terminate()))
  return worker
}

const nextMessage = async (worker) => (await once(worker, 'message'))[0]

const sumOfBits = (tensors) =>
  [...tensors.values()].map(({ data }) =>
    new Uint32Array(data.buffer, data.byteOffset, data.length).reduce((a, b) => a + b),
  )

test.each(['follower', 'publisher'])('a worker of a %s sees only whole versions, sparse or dense', async (side) => {
  const owner = await startNode({ sharedMemory: side === 'publisher' })
  const node = side === 'publisher' ? owner : await joinNode(owner, 'reader', { sharedMemory: true })
  const tensors = randomModel(300_000)
  const published = new Map()
  async function publish() {
    const { seq, bytes } = await owner.model('policy').publish(tensors, { wait: true })
    published.set(seq, sumOfBits(tensors))
    return bytes
  }
  await publish()

  // It reads without pause, and looks twice in each read, so that an update always finds it within one.
  const worker = startWorker(
    node.model('policy'),
    async (model, parent, source) => {
      const sum = new Function(`return ${source}`)()
      for (;;) {
        await model.read(async ({ tensors, version }) => {
          const before = sum(tensors)
          await new Promise((resolve) => setTimeout(resolve, 2))
          parent.postMessage({ seq: version.seq, sums: [before, sum(tensors)] })
        })
      }
    },
    String(sumOfBits),
  )
  const reads = []
  worker.on('message', (read) => reads.push(read))
  const sizes = []
  for (let seq = 1; seq < 24; seq++) {
    while (reads.at(-1)?.seq !== seq) await nextMessage(worker)
    nudge(tensors, seq, seq % 3 === 0 ? 3 : 0.002)
    sizes.push(await publish())
  }
  while (reads.at(-1).seq !== 24) await nextMessage(worker)

  expect(Math.min(...sizes) * 50).toBeLessThan(Math.max(...sizes))
  expect(reads).toEqual(reads.map(({ seq }) => ({ seq, sums: [published.get(seq), published.get(seq)] })))
})

test("a worker's arrays are the node's own memory", async () => {
  const model = (await startNode({ sharedMemory: true })).model('policy')
  await model.publish(new Map([['weight', f32([1, 2, 3])]]))
  const worker = startWorker(model, (shared, parent) =>
    shared.read(({ tensors }) => parent.postMessage(tensors.get('weight').data)),
  )
  const theirs = await nextMessage(worker)
  await model.read(({ tensors }) => {
    // Against the rule that live tensors are read-only, because nothing else tells shared memory from a copy.
    tensors.get('weight').data[1] = 7
    expect([...theirs]).toEqual([1, 7, 3])
  })
})

test.each([
  ['waiting', (model, parent) => model.read(() => new Promise(() => parent.postMessage('reading')))],
  [
    'computing',
    (model, parent) =>
      model.read(() => {
        parent.postMessage('reading')
        Atomics.wait(new Int32Array(new SharedArrayBuffer(4)), 0, 0)
      }),
  ],
])('a worker that is killed while %s within a read frees the lock', async (_doing, work) => {
  const owner = await startNode()
  const follower = await joinNode(owner, 'reader', { sharedMemory: true, lockTimeout: 50 })
  const model = follower.model('policy')
  const tensors = randomModel()
  await owner.model('policy').publish(tensors, { wait: true })
  const worker = startWorker(model, work)
  await nextMessage(worker)

  const heldBack = nextEvent(follower, 'ack', ({ code }) => code === 'pending')
  await owner.model('policy').publish(nudge(tensors, 1))
  await heldBack
  expect(model.version.seq).toBe(1)
  await worker.terminate()
  await model.waitFor(2)
  expect(await liveBits(model)).toEqual(bitsOf(tensors))
})

test('a read that fails or is aborted says why, and leaves the lock free', async () => {
  const node = await startNode({ sharedMemory: true })
  const model = node.model('policy')
  const shared = openSharedModel(model.share())
  await expect(shared.read(() => {})).rejects.toMatchObject({ name: 'WeightSyncError', code: 'not_found' })
  const tensors = randomModel()
  await model.publish(tensors)
  await expect(shared.read(() => Promise.reject(new Error('mine')))).rejects.toThrow('mine')
  await expect(shared.read(() => {}, { signal: AbortSignal.abort(new Error('enough')) })).rejects.toThrow('enough')
  await model.publish(nudge(tensors, 1))
  expect(await liveBits(shared)).toEqual(bitsOf(tensors))
  await node.stop()
  await expect(shared.read(() => {})).rejects.toMatchObject({ code: 'stopped' })
})

test('sharing needs the option', async () => {
  const model = (await startNode()).model('policy')
  expect(() => model.share()).toThrow(/sharedMemory: true/)
})
