// The route that turns a client's version into the live one, at a cost in proportion to the change.
import type { View } from '../../node/api.js'
import type { HostedModel } from '../../node/daemon-api.js'
import { copyInto } from '../../weights/buffers.js'
import { type Change, copyIndices, copyValues, countOf } from '../../weights/change.js'
import { DTYPES, unitBytes } from '../../weights/dtypes.js'
import type { TensorSpec } from '../../weights/layout.js'
import { bytesOf, type Tensor } from '../../weights/tensors.js'
import type { Call } from './call.js'
import { changesSince, offered } from './downloads.js'
import { encodeWeights, factsOf } from './weights-body.js'
import type { Body } from './write-chunks.js'

/** Changes up to this size are copied under the read lock, so that no lease makes the next update copy tensors. */
const COPY_LIMIT_BYTES = 64 * 1024 * 1024

/** Copies integers, never floats, so that NaN payloads survive. */
function gather({ dtype, data }: Tensor, indices: Uint32Array): Uint8Array {
  const unit = unitBytes(dtype)
  const Words = unit === 1 ? Uint8Array : unit === 2 ? Uint16Array : Uint32Array
  const words = unit / Words.BYTES_PER_ELEMENT
  const from = new Words(data.buffer as ArrayBuffer, data.byteOffset, data.byteLength / Words.BYTES_PER_ELEMENT)
  const values = new Words(indices.length * words)
  for (let word = 0; word < words; word++) {
    for (let at = 0; at < indices.length; at++) values[at * words + word] = from[indices[at] * words + word]
  }
  return bytesOf(values)
}

interface Entry {
  spec: TensorSpec
  /** Whether `bytes` reads the view, and so must run while that is held. */
  readsView: boolean
  bytes(offset: number, length: number): Uint8Array
}

/** `scratch` gives memory that is valid until it is next called. */
function entriesOf(name: string, tensor: Tensor, change: Change, scratch: (bytes: number) => ArrayBuffer): Entry[] {
  const { dtype, shape, data } = tensor
  const unit = unitBytes(dtype)
  if (change === 'whole' || DTYPES[dtype].bits < 8 || countOf(change) * (4 + unit) >= data.byteLength) {
    const spec = { name: `whole:${name}`, dtype, shape }
    return [{ spec, readsView: true, bytes: (offset, length) => bytesOf(data, offset, length) }]
  }
  const indices = (start: number, count: number): Uint32Array =>
    copyIndices(change, start, new Uint32Array(scratch(4 * count), 0, count))
  const hasValues = change.every(({ values }) => values)
  return [
    {
      spec: { name: `indices:${name}`, dtype: 'U32', shape: [countOf(change)] },
      readsView: false,
      bytes: (offset, length) => bytesOf(indices(offset / 4, length / 4)),
    },
    {
      spec: { name: `values:${name}`, dtype, shape: [countOf(change)] },
      readsView: !hasValues,
      bytes: (offset, length) =>
        hasValues
          ? copyValues(change, unit, offset / unit, new Uint8Array(scratch(length), 0, length))
          : gather(tensor, indices(offset / unit, length / unit)),
    },
  ]
}

interface ChangesQuery {
  since?: string
  tree?: boolean
}

function encodeChanges(model: HostedModel, { since, tree }: ChangesQuery, view: View): Body & { readsView: boolean } {
  let buffer = new ArrayBuffer(0)
  const scratch = (bytes: number): ArrayBuffer => {
    if (buffer.byteLength < bytes) buffer = new ArrayBuffer(bytes)
    return buffer
  }
  const specs = offered(view, tree)
  const changes = changesSince(model, since, view)
  const entries = specs.flatMap(({ name }) => {
    const tensor = view.tensors.get(name) as Tensor
    const change = changes ? changes.get(name) : 'whole'
    return change && tensor.tiedTo === undefined ? entriesOf(name, tensor, change, scratch) : []
  })
  // The widest first, so that a client can use them where they lie. A whole model keeps its order.
  if (changes) entries.sort((a, b) => unitBytes(b.spec.dtype) - unitBytes(a.spec.dtype))
  const byName = new Map(entries.map((entry) => [entry.spec.name, entry]))
  const tied = specs.filter(({ tiedTo }) => tiedTo !== undefined)
  const body = encodeWeights(
    [...entries.map(({ spec }) => spec), ...tied],
    async (name, offset, length) => (byName.get(name) as Entry).bytes(offset, length),
    { ...factsOf(view.version), complete: !changes },
  )
  return { ...body, readsView: entries.some(({ readsView }) => readsView) }
}

async function copyOf({ length, chunks }: Body): Promise<Body> {
  const copy = Buffer.allocUnsafe(length)
  let filled = 0
  for await (const chunk of chunks) {
    copyInto(copy.subarray(filled, filled + chunk.length), chunk)
    filled += chunk.length
  }
  return { length, chunks: [copy] }
}

export async function sendChanges(call: Call, model: HostedModel, query: ChangesQuery): Promise<void> {
  const { signal } = call
  const ready = await model.read(
    (view) => {
      const body = encodeChanges(model, query, view)
      if (!body.readsView) return body
      return body.length <= COPY_LIMIT_BYTES ? copyOf(body) : undefined
    },
    { signal },
  )
  if (ready) return call.sendBytes(ready)
  const lease = await model.checkout(undefined, { signal })
  try {
    await call.sendBytes(encodeChanges(model, query, lease))
  } finally {
    lease.release()
  }
}
