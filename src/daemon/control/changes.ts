// The route that turns a client's version into the live one, at a cost in proportion to the change.
import type { HostedModel } from '../../node/daemon-api.js'
import { copyInto } from '../../weights/memory/buffers.js'
import {
  type Change,
  type ChangePart,
  copyIndices,
  copyValues,
  countOf,
  type FiledChange,
  loadChange,
} from '../../weights/patch/change.js'
import { DTYPES, unitBytes } from '../../weights/tensors/dtypes.js'
import { SPAN_BYTES, type TensorSpec, tensorBytes } from '../../weights/tensors/layout.js'
import { scanOf, type TensorSource } from '../../weights/tensors/source.js'
import { bytesOf } from '../../weights/tensors/tensors.js'
import type { Call } from './call.js'
import { changesSince, type Held, offered } from './downloads.js'
import { encodeWeights, factsOf } from './weights-body.js'
import type { Body } from './write-chunks.js'

/** Changes up to this size are copied under the read lock, so that no lease makes the next update copy tensors. */
const COPY_LIMIT_BYTES = 64 * 1024 * 1024

/** Copies integers, never floats, so that NaN payloads survive. The indices ascend. */
async function gather(source: TensorSource, spec: TensorSpec, indices: Uint32Array): Promise<Uint8Array> {
  const unit = unitBytes(spec.dtype)
  const Words = unit === 1 ? Uint8Array : unit === 2 ? Uint16Array : Uint32Array
  const words = unit / Words.BYTES_PER_ELEMENT
  const values = new Words(indices.length * words)
  for (let at = 0; at < indices.length; ) {
    const offset = indices[at] * unit - ((indices[at] * unit) % SPAN_BYTES)
    const span = await source.read(spec.name, offset, Math.min(SPAN_BYTES, tensorBytes(spec) - offset))
    const from = new Words(span.buffer as ArrayBuffer, span.byteOffset, span.length / Words.BYTES_PER_ELEMENT)
    const [first, end] = [offset / unit, (offset + span.length) / unit]
    for (; at < indices.length && indices[at] < end; at++)
      for (let word = 0; word < words; word++) values[at * words + word] = from[(indices[at] - first) * words + word]
  }
  return bytesOf(values)
}

interface Entry {
  spec: TensorSpec
  /** Whether `bytes` reads the version, and so must run while that is held. */
  readsVersion: boolean
  bytes(offset: number, length: number): Promise<Uint8Array>
}

/** The entries of one body, which are read one at a time. Of changes that lie on disk, it keeps one tensor's. */
class Entries {
  readonly #source: TensorSource
  #scratch = new ArrayBuffer(0)
  #loaded: { change: Change | FiledChange; result: Change } | undefined

  constructor(source: TensorSource) {
    this.#source = scanOf(source)
  }

  async of(spec: TensorSpec, change: Change | FiledChange): Promise<Entry[]> {
    const { name, dtype, shape } = spec
    const unit = unitBytes(dtype)
    const first = await this.#load(change)
    if (first === 'whole' || DTYPES[dtype].bits < 8 || countOf(first) * (4 + unit) >= tensorBytes(spec)) {
      const bytes: Entry['bytes'] = (offset, length) => this.#source.read(name, offset, length)
      return [{ spec: { name: `whole:${name}`, dtype, shape }, readsVersion: true, bytes }]
    }
    const parts = (): Promise<readonly ChangePart[]> => this.#load(change) as Promise<readonly ChangePart[]>
    const indices = async (start: number, count: number): Promise<Uint32Array> =>
      copyIndices(await parts(), start, new Uint32Array(this.#room(4 * count), 0, count))
    const hasValues = first.every(({ values }) => values)
    return [
      {
        spec: { name: `indices:${name}`, dtype: 'U32', shape: [countOf(first)] },
        readsVersion: typeof change === 'function',
        bytes: async (offset, length) => bytesOf(await indices(offset / 4, length / 4)),
      },
      {
        spec: { name: `values:${name}`, dtype, shape: [countOf(first)] },
        readsVersion: !hasValues,
        bytes: async (offset, length) =>
          hasValues
            ? copyValues(await parts(), unit, offset / unit, new Uint8Array(this.#room(length), 0, length))
            : gather(this.#source, spec, await indices(offset / unit, length / unit)),
      },
    ]
  }

  async #load(change: Change | FiledChange): Promise<Change> {
    if (this.#loaded?.change !== change) this.#loaded = { change, result: await loadChange(change) }
    return this.#loaded.result
  }

  /** Valid until it is next called. */
  #room(bytes: number): ArrayBuffer {
    if (this.#scratch.byteLength < bytes) this.#scratch = new ArrayBuffer(bytes)
    return this.#scratch
  }
}

interface ChangesQuery {
  since?: string
  tree?: boolean
}

async function encodeChanges(
  model: HostedModel,
  { since, tree }: ChangesQuery,
  held: Held,
): Promise<Body & { readsVersion: boolean }> {
  const specs = offered(held, tree)
  const changes = changesSince(model, since, held)
  const maker = new Entries(held.source)
  const entries: Entry[] = []
  for (const spec of specs) {
    const change = changes ? changes.get(spec.name) : 'whole'
    if (change && spec.tiedTo === undefined) entries.push(...(await maker.of(spec, change)))
  }
  // The widest first, so that a client can use them where they lie. A whole model keeps its order.
  if (changes) entries.sort((a, b) => unitBytes(b.spec.dtype) - unitBytes(a.spec.dtype))
  const byName = new Map(entries.map((entry) => [entry.spec.name, entry]))
  const tied = specs.filter(({ tiedTo }) => tiedTo !== undefined)
  const body = encodeWeights(
    [...entries.map(({ spec }) => spec), ...tied],
    (name, offset, length) => (byName.get(name) as Entry).bytes(offset, length),
    { ...factsOf(held.version), complete: !changes },
  )
  return { ...body, readsVersion: entries.some(({ readsVersion }) => readsVersion) }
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
  const ready = await model.readSource(
    async (live) => {
      // On disk, a lease costs the next update nothing.
      if (live.source.scan) return undefined
      const body = await encodeChanges(model, query, live)
      if (!body.readsVersion) return body
      return body.length <= COPY_LIMIT_BYTES ? copyOf(body) : undefined
    },
    { signal },
  )
  if (ready) return call.sendBytes(ready)
  const lease = await model.open(undefined, { signal })
  try {
    await call.sendBytes(await encodeChanges(model, query, lease))
  } finally {
    lease.release()
  }
}
