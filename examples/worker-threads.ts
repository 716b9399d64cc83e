// Worker threads read a model in place, under the node's lock, while it changes. Usage: node worker-threads.js
import { once } from 'node:events'
import { isMainThread, type MessagePort, parentPort, Worker, workerData } from 'node:worker_threads'
import { createNode, openSharedModel } from 'weightsync'

const VERSIONS = 20

async function main(): Promise<void> {
  const trainer = await createNode()
  const agent = await createNode({ join: await trainer.invite(), sharedMemory: true })

  // Every version moves value between two weights, so the whole sums to zero unless a reader sees half an update.
  const data = new Float32Array(2 ** 18)
  const publish = (step: number): Promise<unknown> => {
    data[step] += step
    data[data.length - step] -= step
    const tensors = new Map([['weight', { dtype: 'F32' as const, shape: [data.length], data }]])
    return trainer.model('policy').publish(tensors, { step, waitFor: 1 })
  }
  await publish(1)

  const workers = [1, 2].map(() => {
    const port = agent.model('policy').share()
    return new Worker(new URL(import.meta.url), { workerData: port, transferList: [port] })
  })
  await Promise.all(workers.map((worker) => once(worker, 'message')))
  const reports = Promise.all(workers.map((worker) => once(worker, 'message')))
  for (let step = 2; step <= VERSIONS; step++) await publish(step)
  for (const [report] of await reports) console.log(JSON.stringify(report))

  await agent.stop()
  await trainer.stop()
}

async function work(port: MessagePort): Promise<void> {
  const model = openSharedModel(port)
  const report = { reads: 0, mixed: 0, shared: true, first: 0, last: 0 }
  while (report.last < VERSIONS) {
    await model.read(({ tensors, version }) => {
      const weight = tensors.get('weight')?.data as Float32Array
      if (weight.reduce((sum, value) => sum + value) !== 0) report.mixed++
      report.shared &&= weight.buffer instanceof SharedArrayBuffer
      report.first ||= version.seq
      report.last = version.seq
    })
    if (report.reads++ === 0) parentPort?.postMessage('reading')
  }
  model.close()
  parentPort?.postMessage(report)
}

await (isMainThread ? main() : work(workerData))
