// A trainer and a follower in one process. Usage: node quick-start.js
import { createNode } from 'weightsync'

const trainer = await createNode()
const follower = await createNode({ join: await trainer.invite({ role: 'reader' }) })

const weight = Float32Array.from({ length: 512 * 512 }, (_, at) => Math.sin(at))
const tensors = new Map([['weight', { dtype: 'F32' as const, shape: [512, 512], data: weight }]])
const policy = follower.model('policy')

for (let step = 0; step < 5; step++) {
  // In place of training, this moves one weight in a hundred.
  for (let at = step; at < weight.length; at += 100) weight[at] *= 0.999
  const published = await trainer.model('policy').publish(tensors, { step })

  await policy.waitFor(published)
  const identical = await policy.read((live) => {
    const { buffer, byteOffset, byteLength } = live.tensors.get('weight')?.data ?? new Uint8Array()
    return Buffer.from(buffer, byteOffset, byteLength).equals(Buffer.from(weight.buffer))
  })
  console.log(
    `version ${published.seq}: sent ${published.bytes} of ${published.modelBytes} bytes, identical: ${identical}`,
  )
}

await follower.stop()
await trainer.stop()
