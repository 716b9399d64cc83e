// Trains the line that agent.ts serves towards y = 3x + 1, a step at a time. Usage: node agent-trainer.js [PAUSE_MS]
import { setTimeout } from 'node:timers/promises'
import { createNode } from 'weightsync'

const node = await createNode()
let running = true
for (const signal of ['SIGINT', 'SIGTERM']) process.once(signal, () => (running = false))
console.log(`WEIGHTSYNC_JOIN=${await node.invite({ role: 'reader' })}`)

const weight = new Float32Array(1)
const bias = new Float32Array(1)
const tensors = new Map([
  ['weight', { dtype: 'F32' as const, shape: [1], data: weight }],
  ['bias', { dtype: 'F32' as const, shape: [1], data: bias }],
])

for (let step = 1; running; step++) {
  const x = Math.sin(step)
  const error = weight[0] * x + bias[0] - (3 * x + 1)
  weight[0] -= 0.05 * error * x
  bias[0] -= 0.05 * error
  const { seq } = await node.model('policy').publish(tensors, { step })
  console.log(`version ${seq}: y = ${weight[0]} x + ${bias[0]}`)
  await setTimeout(Number(process.argv[2] ?? 1000))
}
await node.stop()
