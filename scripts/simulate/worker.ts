import '../../src/node/libp2p/node20.js'
import { parentPort, workerData } from 'node:worker_threads'
import { KNOWN_FAULTS } from './known-faults.js'
import { signByHash } from './signatures.js'
import { simulate } from './simulate.js'

signByHash()
if (workerData) KNOWN_FAULTS[workerData]()

parentPort?.on('message', async ({ seed, wantsEvents }: { seed: number; wantsEvents: boolean }) => {
  const outcome = await simulate(seed).catch((error: Error) => {
    const failure = { promise: 'no silent drop', message: `the run ended with ${error.stack}` }
    return { seed, ok: false, trace: '', simulatedSeconds: 0, failure, events: [] }
  })
  parentPort?.postMessage(outcome.ok && !wantsEvents ? { ...outcome, events: [] } : outcome)
})
