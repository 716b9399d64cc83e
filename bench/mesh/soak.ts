// Three nodes stay in this process, which is measured, while a version a second is published and members come and go:
// in this process, with new keys, and in another, which is killed.
// Usage: node --expose-gc dist/bench/mesh/soak.js [MINUTES]
import './census.js'
import { fork } from 'node:child_process'
import { once } from 'node:events'
import { join } from 'node:path'
import { setTimeout as delay } from 'node:timers/promises'
import { fileURLToPath } from 'node:url'
import { createNode, type NodeOptions, type WeightSyncNode } from '../../src/index.js'
import { type Census, takeCensus } from './census.js'
import { check, digestOf, MIB, MODEL, median, nudge, randomModel, scratchDir, show } from './common.js'

const ROUND_MS = 10_000
const CATCH_UP_MS = 180_000
/** Small, so that history is being reclaimed for most of the run. */
const MAX_DISK = 2 * MIB

async function visit(options: NodeOptions, seq: number): Promise<WeightSyncNode> {
  const node = await createNode({ maxDisk: MAX_DISK, joinTimeout: CATCH_UP_MS, ...options })
  await node.model(MODEL).waitFor(seq, { signal: AbortSignal.timeout(CATCH_UP_MS) })
  return node
}

async function visitAndBeKilled(options: NodeOptions[], seq: number): Promise<void> {
  const child = fork(fileURLToPath(import.meta.url))
  const exited = once(child, 'exit')
  child.send({ options, seq })
  await Promise.race([once(child, 'message'), exited.then(() => Promise.reject(new Error('A visitor failed.')))])
  child.kill('SIGKILL')
  await exited
}

async function soak(minutes: number): Promise<void> {
  const dir = scratchDir()
  const owner = await createNode({ dir: join(dir, 'owner'), maxDisk: MAX_DISK })
  const ticket = await owner.invite()
  const tensors = randomModel(MIB / 4)
  let head = await owner.model(MODEL).publish(tensors)
  const stayers = await Promise.all(['a', 'b'].map((name) => visit({ join: ticket, dir: join(dir, name) }, 1)))
  const samples: Census[] = []
  const end = performance.now() + minutes * 60_000
  let visits = 0
  for (let round = 0; performance.now() < end; round++) {
    const here = [{}, { listen: [] }, { dir: join(dir, 'returning') }].map(async (options) => {
      const node = await visit({ join: ticket, ...options }, head.seq + 2)
      await node.stop()
    })
    const killed = round % 3 === 0 ? [{ join: ticket, dir: join(dir, 'killed') }, { join: ticket }] : []
    let over = false
    const visiting = Promise.all([delay(ROUND_MS), ...here, killed.length > 0 && visitAndBeKilled(killed, head.seq)])
    void visiting.then(() => {
      over = true
    })
    while (!over) {
      head = await owner.model(MODEL).publish(nudge(tensors))
      await stayers[0].model(MODEL).read((view) => digestOf(view.tensors))
      await delay(1000)
    }
    visits += here.length + killed.length
    samples.push(await takeCensus())
    show({ round, seq: head.seq, visits, members: owner.status().peers.length, ...samples.at(-1) })
  }

  for (const node of stayers) {
    await node.model(MODEL).waitFor(head, { signal: AbortSignal.timeout(CATCH_UP_MS) })
    const digest = await node.model(MODEL).read((view) => digestOf(view.tensors))
    check(`a follower holds version ${head.seq} bit for bit`, digest === digestOf(tensors))
  }
  // The first quarter is for warming up: code is compiled, and the store and the caches fill.
  const quarter = Math.floor(samples.length / 4)
  for (const name of ['memoryKiB', 'handles', 'files', 'listeners'] as const) {
    const values = samples.map((sample) => sample[name])
    const [early, late] = [values.slice(quarter, 2 * quarter), values.slice(-quarter)].map(median)
    check(`${name} grew by at most 5%: ${early} in the second quarter, ${late} in the last`, late <= early * 1.05)
  }
  await Promise.all([owner, ...stayers].map((node) => node.stop()))
}

if (process.send) {
  process.on('disconnect', () => process.exit())
  const [{ options, seq }] = (await once(process, 'message')) as [{ options: NodeOptions[]; seq: number }]
  await Promise.all(options.map((each) => visit(each, seq)))
  process.send('caught up')
} else await soak(Number(process.argv[2] ?? 20))
