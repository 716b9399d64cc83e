// A program as a user writes it. types.test.ts compiles it against the built package, and runs it.
import { createNode, type LoadOptions, type ModelStatus, type TypedTensor, type VersionSelector } from 'weightsync'
import { decodeCheckpoint, encodeCheckpoint, type Tensor } from 'weightsync/spfc'

export type Named = [LoadOptions, ModelStatus, VersionSelector]

function sum(tensor: TypedTensor | undefined): number {
  if (tensor?.dtype !== 'F32') return Number.NaN
  const data: Float32Array = tensor.data
  return data.reduce((total, value) => total + value)
}

// As in the first release, a tensor that is handed in may have raw bytes.
const raw: Tensor = { dtype: 'F32', shape: [2], data: new Uint8Array(Float32Array.of(1, 2).buffer) }

async function main(): Promise<unknown[]> {
  await using node = await createNode({ listen: [] })
  const model = node.model('m')
  await model.publish(decodeCheckpoint(encodeCheckpoint({ model: 'm', tensors: { w: raw } })).tensors)
  const seen: unknown[] = []
  {
    using lease = await model.checkout()
    using follower = await model.follow({ w: { dtype: 'F32', shape: [2], data: new Float32Array(2) } })
    seen.push(sum(lease.tensors.get('w')), follower.version?.seq, node.status().models.m.leases)
  }
  return [...seen, node.status().models.m.leases]
}

console.log(JSON.stringify(await main()))
