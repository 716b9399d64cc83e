// The pickle that says which tensors a native checkpoint has, and where each rank's chunk of them lies.
import { quote } from '../../errors.js'
import { MAX_DIMENSIONS, MAX_NAME_BYTES } from '../../weights/tensors/layout.js'
import { unpickle } from '../pytorch/pickle.js'
import { calleeOf, entriesOf, itemsOf, nameOf, PyObject, type PyValue } from '../pytorch/python-values.js'
import { countsOf, dtypeNamed, isCount } from '../pytorch/torch-tensor.js'
import { damaged, unsupported } from '../refusals.js'
import type { Box, SavedValue } from './saved.js'

/** More than any of PyTorch's records has. */
const MAX_FIELDS = 16

/** Where a value, or a chunk of one, was written. */
export interface Place {
  file: string
  offset: number
  length: number
}

type Maybe = PyValue | undefined

/** As `lookUp`, without the map that it would keep for each of a million records. */
function field(record: Maybe, name: string): Maybe {
  const pairs = (record instanceof PyObject && record.state instanceof PyObject && record.state.pairs) || []
  for (let at = 0; at < Math.min(pairs.length, 2 * MAX_FIELDS); at += 2) if (pairs[at] === name) return pairs[at + 1]
  return undefined
}

function typeOf(name: string, record: Maybe): SavedValue['type'] {
  if (calleeOf(record).endsWith('.BytesStorageMetadata')) return undefined
  const [properties, shape] = [field(record, 'properties'), countsOf(field(record, 'size'))]
  if (!(properties instanceof PyObject) || !shape) throw damaged(`it has no shape for tensor ${quote(name)}`)
  // Early versions pickled the properties by name, and later ones as a tuple.
  const type = dtypeNamed(nameOf(field(properties, 'dtype') ?? itemsOf(properties.state)[0]))
  return 'fault' in type ? type : { ...type, shape }
}

/** Another planner than PyTorch's may keep anything there. */
function keysOf(name: string, path: Maybe): string[] | undefined {
  const items = itemsOf(path)
  if (items.length > MAX_DIMENSIONS || name.length > MAX_NAME_BYTES) return undefined
  const keys = items.flatMap((key) => (typeof key === 'string' || typeof key === 'number' ? String(key) : []))
  return keys.length > 0 && keys.every((key) => key.length <= name.length) && keys.join('.') === name ? keys : undefined
}

function placeOf(name: string, record: Maybe): Place {
  const [file, offset, length] = ['relative_path', 'offset', 'length'].map((key) => field(record, key))
  if (typeof file !== 'string' || !isCount(offset) || !isCount(length)) {
    throw damaged(`it does not say where a part of ${quote(name)} is`)
  }
  const [transform] = itemsOf(field(record, 'transform_descriptors'))
  if (transform === undefined) return { file, offset, length }
  if (typeof transform !== 'string') throw damaged(`it does not say how ${quote(name)} was written`)
  const remedy = transform.startsWith('stream.zstd/')
    ? ', or convert it with `python -m torch.distributed.checkpoint.format_utils dcp_to_torch FOLDER OUT.pt`'
    : ''
  throw unsupported(`it was saved through the extension ${quote(transform)}; save it without _extensions${remedy}.`)
}

export class Metadata {
  /** In the order of the state dict, where that is recorded. */
  readonly values: SavedValue[]
  /** How many objects its pickle has. */
  readonly objects: number
  readonly #records: ReadonlyMap<string, PyValue>
  /** By name: for each stored part, its index and its place in turn. */
  readonly #stored = new Map<string, PyValue[]>()
  /** Any number of tensors could share one long list of chunks. */
  #chunksLeft: number

  constructor(bytes: Buffer) {
    const { value: root, objects } = unpickle(bytes)
    this.objects = objects
    const [records, stored] = [field(root, 'state_dict_metadata'), field(root, 'storage_data')]
    if (!(records instanceof PyObject && stored instanceof PyObject)) {
      throw unsupported("it is not the metadata that torch.distributed.checkpoint's FileSystemWriter writes.")
    }
    this.#records = entriesOf(records)
    this.#chunksLeft = bytes.length
    const paths = entriesOf(field(root, 'planner_data'))
    const names = new Set([...paths.keys(), ...this.#records.keys()].filter((name) => this.#records.has(name)))
    this.values = [...names].map((name) => ({
      name,
      keys: keysOf(name, paths.get(name)),
      type: typeOf(name, this.#records.get(name)),
    }))
    const pairs = stored.pairs ?? []
    for (let at = 0; at < pairs.length; at += 2) {
      const name = field(pairs[at], 'fqn')
      if (typeof name !== 'string') throw damaged('it stores something that has no name')
      if (!this.#stored.get(name)?.push(pairs[at], pairs[at + 1])) this.#stored.set(name, [pairs[at], pairs[at + 1]])
    }
  }

  /** Of a value that is no tensor. */
  placeOf(name: string): Place {
    return placeOf(name, this.#stored.get(name)?.[1])
  }

  /** Those that are not empty. */
  chunksOf(name: string): (Box & Place)[] {
    const chunks = itemsOf(field(this.#records.get(name), 'chunks'))
    this.#chunksLeft -= chunks.length
    if (this.#chunksLeft < 0) throw damaged('it lists more shards than it stores')
    const stored = this.#stored.get(name) ?? []
    const places = new Map<string | undefined, PyValue>()
    for (let at = 0; at < stored.length; at += 2)
      places.set(countsOf(field(stored[at], 'offset'))?.join(), stored[at + 1])
    return chunks.flatMap((chunk) => {
      const [offsets, sizes] = [countsOf(field(chunk, 'offsets')), countsOf(field(chunk, 'sizes'))]
      if (!offsets || !sizes) throw damaged(`a shard of tensor ${quote(name)} has no shape`)
      return sizes.includes(0) ? [] : { offsets, sizes, ...placeOf(name, places.get(offsets.join())) }
    })
  }
}
