// A member that is a program with a node in it.
import type { Tensors, WeightSyncNode } from '../../src/index.js'
import { MODEL } from '../mesh/common.js'
import { serve } from '../speed/agent.js'
import { createNode, digest, loadWeights, saveWeights, watchStalls } from '../speed/embedded.js'
import { CHANNEL, memberOf, type Ops } from './member.js'

let node: WeightSyncNode
let stall: () => number
let taken: Tensors
let loaded: Tensors
const model = () => node.model(MODEL)

const member = memberOf({
  async start(settings) {
    node = await createNode(settings)
    stall = watchStalls(node)
  },
  stop: () => node.stop(),
  invite: () => node.invite({ role: 'learner' }),
  async take({ file }) {
    taken = (await loadWeights(file)).tensors
  },
  async blank({ file }) {
    loaded = (await loadWeights(file)).tensors
    for (const { data } of loaded.values()) new Uint8Array(data.buffer, data.byteOffset, data.byteLength).fill(0)
  },
  publish: async ({ waitFor }) => (await model().publish(taken, { waitFor })).seq,
  reach: ({ seq }) => model().waitFor(seq),
  load: () => model().copyTo(loaded),
  export: ({ path }) => model().read(({ tensors }) => saveWeights(path, tensors)),
  rollback: async ({ version }) => (await model().rollback(version, { waitFor: 1 })).seq,
  promote: (options) => model().promote(CHANNEL, options),
  setQuorum: (policy) => model().setPolicy(policy),
  contribute: ({ base }) => model().contribute(taken, { base, wait: true }),
  status: async () => (await node.survey()).models[MODEL]?.seq,
  crc: async (given) => (given.loaded ? digest(loaded) : model().read(({ tensors }) => digest(tensors))),
  stall: () => stall(),
})

await serve({ call: ({ name, given }: { name: keyof Ops; given: never }) => member.call(name, given) })
