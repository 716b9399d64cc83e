// One target's long run. It has a thread of its own, so that main.ts outlives a hang or an exhausted heap.
import { parentPort, workerData } from 'node:worker_threads'
import { Fuzzer } from './fuzzer.js'
import { measuredAttempt } from './trial.js'

const { name, seed, seconds, branches, pulse, current } = workerData
const hits = new Uint32Array(branches)
/** For each branch, a bit for each power of two that its count has reached. */
const seen = new Uint32Array(branches)

// Counted modules need this before they load.
Object.assign(globalThis, { __hits: hits })
const target = await (await import('./targets.js')).loadTarget(name)

function advanced(): boolean {
  let found = false
  for (let branch = 0; branch < branches; branch++) {
    if (hits[branch] === 0) continue
    const bit = 1 << Math.clz32(hits[branch])
    found ||= (seen[branch] & bit) === 0
    seen[branch] |= bit
  }
  return found
}

function attempt(_, input: Buffer) {
  current.set(input)
  pulse[1] = input.length
  Atomics.add(pulse, 0, 1)
  hits.fill(0)
  return measuredAttempt(target, input)
}

// What runs as a module loads is covered too.
advanced()
const fuzzer = new Fuzzer(target, { seed, attempt, advanced })
await fuzzer.start()
let reported = 0
for (const end = performance.now() + seconds * 1000; ; await fuzzer.step()) {
  if (fuzzer.faults.size > reported) {
    for (const fault of [...fuzzer.faults.values()].slice(reported)) parentPort.postMessage({ fault })
    reported = fuzzer.faults.size
  }
  if (performance.now() > end) break
}
target.close?.()
const { executions, results, corpus } = fuzzer
parentPort.postMessage({ summary: { executions, results, corpus: corpus.length, seen } })
