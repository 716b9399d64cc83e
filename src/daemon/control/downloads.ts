// The routes that send weights. None of them holds the model's lock while it writes to a client.
import { quote, WeightSyncError } from '../../errors.js'
import type { View } from '../../node/api.js'
import type { HostedModel } from '../../node/daemon-api.js'
import type { Change } from '../../weights/change.js'
import { DTYPES, unitBytes } from '../../weights/dtypes.js'
import { mainTensors } from '../../weights/file-names.js'
import type { TensorSpec } from '../../weights/layout.js'
import { bytesOf, type Tensor, type Tensors } from '../../weights/tensors.js'
import type { Call } from './call.js'
import { encodeWeights, factsOf } from './weights-body.js'
import type { Body } from './write-chunks.js'

/** Changes up to this size are copied under the read lock, so that no lease makes the next update copy tensors. */
const COPY_LIMIT_BYTES = 64 * 1024 * 1024

export function specsOf(tensors: Tensors): TensorSpec[] {
  return [...tensors].map(([name, { dtype, shape, tiedTo }]) => ({ name, dtype, shape, tiedTo }))
}

/** Without `tree`, those of the main weights, which is all that a client knows of that does not ask. */
function offered({ tensors }: View, tree: boolean | undefined): TensorSpec[] {
  const all = specsOf(tensors)
  const main = mainTensors(all)
  const names = new Set(main.map(({ name }) => name))
  return tree || main.some(({ tiedTo }) => tiedTo !== undefined && !names.has(tiedTo)) ? all : [...main]
}

function changesSince(
  model: HostedModel,
  since: string | undefined,
  { version }: View,
): Map<string, Change> | undefined {
  if (since === undefined) return undefined
  return since === version.id ? new Map() : model.changesBetween(since, version.id)
}

export async function sendWeights(
  call: Call,
  model: HostedModel,
  options: { at?: number | string; since?: string; files?: boolean; tree?: boolean },
): Promise<void> {
  const lease = await model.checkout(options.at, { signal: call.signal })
  try {
    const { tensors, version } = lease
    const changes = changesSince(model, options.since, lease)
    const all = offered(lease, options.tree)
    const specs = all.filter(({ name, tiedTo }) => changes?.has(tiedTo ?? name) ?? true)
    const files = options.files ? await lease.files() : undefined
    const facts = { ...factsOf(version), files, complete: specs.length === all.length }
    const read = async (name: string, offset: number, length: number): Promise<Uint8Array> =>
      bytesOf((tensors.get(name) as Tensor).data, offset, length)
    await call.sendBytes(encodeWeights(specs, read, facts))
  } finally {
    lease.release()
  }
}

export async function sendFile(call: Call, model: HostedModel, name: string, at?: number | string): Promise<void> {
  const lease = await model.checkout(at, { signal: call.signal })
  const bytes = (await lease.files().finally(() => lease.release())).get(name)
  if (!bytes)
    throw new WeightSyncError('not_found', `That version has no companion file ${quote(name)}. See its "files".`)
  await call.sendBytes({ length: bytes.length, chunks: [bytes] })
}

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

/** An entry of the body. `bytes` reads the view, so it must run while that is held. */
interface Entry {
  spec: TensorSpec
  bytes(offset: number, length: number): Uint8Array
}

function entriesOf(name: string, tensor: Tensor, change: Change): Entry[] {
  const { dtype, shape, data } = tensor
  const unit = unitBytes(dtype)
  if (change === 'whole' || DTYPES[dtype].bits < 8 || change.length * (4 + unit) >= data.byteLength) {
    return [{ spec: { name: `whole:${name}`, dtype, shape }, bytes: (offset, length) => bytesOf(data, offset, length) }]
  }
  return [
    {
      spec: { name: `indices:${name}`, dtype: 'U32', shape: [change.length] },
      bytes: (offset, length) => bytesOf(change, offset, length),
    },
    {
      spec: { name: `values:${name}`, dtype, shape: [change.length] },
      bytes: (offset, length) => gather(tensor, change.subarray(offset / unit, (offset + length) / unit)),
    },
  ]
}

interface ChangesQuery {
  since?: string
  tree?: boolean
}

function encodeChanges(model: HostedModel, { since, tree }: ChangesQuery, view: View): Body {
  const specs = offered(view, tree)
  const changes = changesSince(model, since, view)
  const entries = specs.flatMap(({ name }) => {
    const tensor = view.tensors.get(name) as Tensor
    const change = changes ? changes.get(name) : 'whole'
    return change && tensor.tiedTo === undefined ? entriesOf(name, tensor, change) : []
  })
  const byName = new Map(entries.map((entry) => [entry.spec.name, entry]))
  const tied = specs.filter(({ tiedTo }) => tiedTo !== undefined)
  return encodeWeights(
    [...entries.map(({ spec }) => spec), ...tied],
    async (name, offset, length) => (byName.get(name) as Entry).bytes(offset, length),
    { ...factsOf(view.version), complete: !changes },
  )
}

async function copyOf({ length, chunks }: Body): Promise<Body> {
  const copy = Buffer.allocUnsafe(length)
  let filled = 0
  for await (const chunk of chunks) {
    copy.set(chunk, filled)
    filled += chunk.length
  }
  return { length, chunks: [copy] }
}

export async function sendChanges(call: Call, model: HostedModel, query: ChangesQuery): Promise<void> {
  const { signal } = call
  const small = await model.read(
    (view) => {
      const body = encodeChanges(model, query, view)
      return body.length <= COPY_LIMIT_BYTES ? copyOf(body) : undefined
    },
    { signal },
  )
  if (small) return call.sendBytes(small)
  const lease = await model.checkout(undefined, { signal })
  try {
    await call.sendBytes(encodeChanges(model, query, lease))
  } finally {
    lease.release()
  }
}
