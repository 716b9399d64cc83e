import { joinNode, startNode } from './nodes.js'

/** An owner that has published `first` under a policy, and its learners. `options` go to each node by its place. */
export async function federation(first, count, policy = {}, options = []) {
  const owner = await startNode(options[0])
  const writer = owner.model('m')
  await writer.setPolicy(policy)
  const nodes = []
  while (nodes.length < count) nodes.push(await joinNode(owner, 'learner', options[nodes.length + 1]))
  const base = await writer.publish(first, { wait: true, metadata: { format: 'pt' } })
  return { owner, writer, nodes, learners: nodes.map((node) => node.model('m')), base }
}

/** As f32, whatever the model's dtype. */
export async function floatsOf(model, name = 'w') {
  const { dtype, data } = (await model.draft()).tensors.get(name)
  return dtype === 'BF16' ? new Float32Array(Uint32Array.from(data, (code) => code << 16).buffer) : data
}
