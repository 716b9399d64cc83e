// node dist/bench/speed/merge-memory.js [STRATEGY]: the peak memory of a writer that receives and merges 2, and of
// one that merges 20, dense contributions to a 256 MiB model. It fails if the second is over 20% more.
// Needs 7 GB of disk and 10 GB of memory.
import { join } from 'node:path'
import { createNode, type MergeStrategy, type Tensors, type WeightSyncNode } from '../../src/index.js'
import { script, serve, withAgents } from './agent.js'
import { SCRATCH } from './setup.js'

const TENSORS = 16
const ELEMENTS = 4 * 2 ** 20
/** Learners that join and contribute at the same time. */
const AT_ONCE = 4
const MAX_RATIO = 1.2
const FOLDER = { maxDisk: 16 * 2 ** 30 }

/** Every element of every seed's weights is a different number. */
function weightsOf(seed: number): Tensors {
  let state = 0x9e3779b9 * (seed + 1)
  const tensors: Tensors = new Map()
  for (let index = 0; index < TENSORS; index++) {
    const data = new Float32Array(ELEMENTS)
    for (let at = 0; at < ELEMENTS; at++) {
      state = (Math.imul(state, 1664525) + 1013904223) | 0
      data[at] = state / 2 ** 36
    }
    tensors.set(`layer${index}`, { dtype: 'F32', shape: [ELEMENTS], data })
  }
  return tensors
}

function serveNodes(): Promise<void> {
  let writer: WeightSyncNode
  return serve({
    found: async ({ dir }: { dir: string }) => {
      const node = await createNode({ dir, ...FOLDER })
      await node.model('model').publish(weightsOf(0))
      await node.stop()
    },
    open: async ({ dir, quorum, strategy }: { dir: string; quorum: number; strategy: MergeStrategy }) => {
      writer = await createNode({ dir, ...FOLDER })
      await writer.model('model').setPolicy({ quorum, strategy, deadline: 3_600_000 })
      return writer.invite({ role: 'learner' })
    },
    contribute: async ({ ticket, seed }: { ticket: string; seed: number }) => {
      const node = await createNode({ join: ticket, ...FOLDER })
      const base = await node.model('model').waitFor(1)
      const { status } = await node.model('model').contribute(weightsOf(seed), { base, timeout: 900_000 })
      await node.stop()
      if (status === 'queued') throw new Error('The writer did not take a contribution.')
    },
    merged: async () => {
      const { merge } = await writer.model('model').waitFor(2)
      return { contributors: merge?.contributors.length, peakMB: (process.resourceUsage().maxRSS * 1024) / 1e6 }
    },
  })
}

/** The writer is a fresh process, which has never held the arrays that the first version was published from. */
function peakOf(quorum: number, strategy: string): Promise<number> {
  const command = [...script('merge-memory.js'), '--serve']
  const dir = join(SCRATCH, String(quorum))
  return withAgents(Array(1 + Math.min(quorum, AT_ONCE)).fill(command), async (writer, ...learners) => {
    await learners[0].call('found', { dir })
    const ticket = await writer.call<string>('open', { dir, quorum, strategy })
    let seed = 0
    await Promise.all(
      learners.map(async (learner) => {
        while (seed < quorum) await learner.call('contribute', { ticket, seed: ++seed })
      }),
    )
    const { contributors, peakMB } = await writer.call<{ contributors: number; peakMB: number }>('merged')
    if (contributors !== quorum) throw new Error(`${contributors} of ${quorum} contributions were merged.`)
    console.log(`${strategy}, ${quorum} contributions: ${peakMB.toFixed(0)} MB`)
    return peakMB
  })
}

const [argument = 'contributor-mean'] = process.argv.slice(2)
if (argument === '--serve') await serveNodes()
const [few, many] = await Promise.all([peakOf(2, argument), peakOf(20, argument)])
const ratio = many / few
console.log(`20 take ${ratio.toFixed(2)} times the memory of 2; the limit is ${MAX_RATIO}`)
if (ratio > MAX_RATIO) process.exitCode = 1
