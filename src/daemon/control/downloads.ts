// The routes that send weights as safetensors. None of them holds the model's lock while it writes to a client.
import { quote, WeightSyncError } from '../../errors.js'
import type { Changes, OpenVersion } from '../../node/daemon-api.js'
import { copyOf } from '../../weights/memory/buffers.js'
import { DTYPES, unitBytes } from '../../weights/tensors/dtypes.js'
import { mainTensors } from '../../weights/tensors/file-names.js'
import { elementCount, type Layout, type TensorSpec, tensorBytes } from '../../weights/tensors/layout.js'
import { scanOf, type TensorSource } from '../../weights/tensors/source.js'
import { bytesOf } from '../../weights/tensors/tensors.js'
import type { Call } from './call.js'
import { encodeWeights, factsOf } from './weights-body.js'

/** A safetensors header needs its sizes first, so `/changes` keeps so much in memory, and sends the rest whole. */
const MAX_KEPT_BYTES = 64 * 2 ** 20

interface Query {
  since?: string
  tree?: boolean
  files?: boolean
}

/** Without `tree`, those of the main weights, which is all that a client knows of that does not ask. */
export function offered({ tensors }: Layout, tree: boolean | undefined): readonly TensorSpec[] {
  const main = mainTensors(tensors)
  const names = new Set(main.map(({ name }) => name))
  return tree || main.some(({ tiedTo }) => tiedTo !== undefined && !names.has(tiedTo)) ? tensors : main
}

export async function changesSince(opened: OpenVersion, since: string | undefined): Promise<Changes | undefined> {
  return since === undefined ? undefined : opened.changesSince(since)
}

export async function sendWeights(call: Call, opened: OpenVersion, query: Query): Promise<void> {
  const changes = await changesSince(opened, query.since)
  const changed = new Set<string>()
  await changes?.(({ tensor }) => changed.add(tensor.name))
  const all = offered(opened.source.layout, query.tree)
  const specs = all.filter(({ name, tiedTo }) => !changes || changed.has(tiedTo ?? name))
  const files = query.files ? await opened.files() : undefined
  const facts = { ...factsOf(opened.version), files, complete: specs.length === all.length }
  await call.sendBytes(encodeWeights(specs, scanOf(opened.source).read, facts))
}

/** For each tensor that changed, its indices and its values in parts; or `null` if it has to go whole. */
async function collect(changes: Changes): Promise<Map<string, Record<'indices' | 'values', Uint8Array[]> | null>> {
  const found = new Map<string, Record<'indices' | 'values', Uint8Array[]> | null>()
  let kept = 0
  await changes(({ tensor: { name, dtype, shape }, offset }, patch) => {
    const parts = found.has(name) ? found.get(name) : { indices: [], values: [] }
    found.set(name, null)
    if (!parts || !patch?.indices || DTYPES[dtype].bits < 8 || elementCount(shape) > 2 ** 32) return
    kept += patch.indices.byteLength + patch.values.length
    if (kept > MAX_KEPT_BYTES) return
    const origin = offset / unitBytes(dtype)
    parts.indices.push(bytesOf(patch.indices.map((at) => at + origin)))
    parts.values.push(copyOf(patch.values))
    found.set(name, parts)
  })
  return found
}

export async function sendChanges(call: Call, opened: OpenVersion, query: Query): Promise<void> {
  const changes = await changesSince(opened, query.since)
  const found = changes && (await collect(changes))
  const specs = offered(opened.source.layout, query.tree)
  const kept = new Map<string, Uint8Array>()
  const entries = specs.flatMap((spec): TensorSpec[] => {
    const { name, dtype, tiedTo } = spec
    const parts = found ? found.get(name) : null
    if (tiedTo !== undefined || parts === undefined) return []
    const [indices, values] = [parts?.indices, parts?.values].map((each) => Buffer.concat(each ?? []))
    if (!parts || indices.length + values.length >= tensorBytes(spec)) return [{ ...spec, name: `whole:${name}` }]
    found?.delete(name)
    kept.set(`indices:${name}`, indices).set(`values:${name}`, values)
    const shape = [indices.length / 4]
    return [
      { name: `indices:${name}`, dtype: 'U32', shape },
      { name: `values:${name}`, dtype, shape },
    ]
  })
  // The widest first, so that a client can use them where they lie. A whole model keeps its order.
  if (changes) entries.sort((a, b) => unitBytes(b.dtype) - unitBytes(a.dtype))
  const scan = scanOf(opened.source)
  const read: TensorSource['read'] = async (name, offset, length) =>
    kept.get(name)?.subarray(offset, offset + length) ?? scan.read(name.slice('whole:'.length), offset, length)
  const tied = specs.filter(({ tiedTo }) => tiedTo !== undefined)
  await call.sendBytes(encodeWeights([...entries, ...tied], read, { ...factsOf(opened.version), complete: !changes }))
}

export async function sendFile(call: Call, opened: OpenVersion, { name }: { name: string }): Promise<void> {
  const bytes = (await opened.files()).get(name)
  if (!bytes)
    throw new WeightSyncError('not_found', `That version has no companion file ${quote(name)}. See its "files".`)
  await call.sendBytes({ length: bytes.length, chunks: [bytes] })
}
