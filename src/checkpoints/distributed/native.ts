// The native form: metadata, and data files in which each chunk is a whole file of torch.save.
import { basename, join } from 'node:path'
import { LRUCache } from 'lru-cache'
import { hasCode, quote } from '../../errors.js'
import { elementCount, sameShape } from '../../weights/tensors/layout.js'
import type { ReadRange, StoredTensor } from '../checkpoint.js'
import { type FileSet, type InputFile, readSmallFile, stampOf } from '../input-file.js'
import { openZipContainer } from '../pytorch/containers.js'
import { checkObjects, MAX_PICKLE_BYTES } from '../pytorch/pickle.js'
import { counterOf, readLoneView } from '../pytorch/read.js'
import { tensorOf } from '../pytorch/torch-tensor.js'
import { checkNoStandIn, RECOGNISE_BYTES } from '../recognise.js'
import { about, listNames, refusal, unsupported } from '../refusals.js'
import { readSafetensors } from '../safetensors-file.js'
import { BAND_BYTES } from './assembler.js'
import { FINISH_OR_COPY, isMetadataFile } from './file-names.js'
import { Metadata, type Place } from './metadata.js'
import { typeOfShard } from './rank-shards.js'
import type { Box, Chunk, SavedState, SavedValue, TensorType } from './saved.js'

const MAX_COUNTER_BYTES = 65_536
/** The least that a strided chunk is gathered by. */
const MIN_GATHER_BYTES = 65_536

/** Its metadata's word for a chunk. */
type Described = Box & Place & { name: string; type: TensorType }

const mismatch = ({ name, offset }: Described): Error =>
  refusal(
    `what it has at byte ${offset} is not the shard of ${quote(name)} that the metadata describes; if a save is overwriting this folder let it finish, or else copy or save it again.`,
  )

class DataFile {
  /** Chunks that lay over one another could make a small file stand for any number of bytes. */
  #unclaimed: number
  /** FileSystemWriter can also put all of a file's tensors into one safetensors file, at its end. */
  #safetensors: Map<string, StoredTensor> | undefined

  constructor(readonly input: InputFile) {
    this.#unclaimed = input.size
  }

  claim(chunk: Described): void {
    this.input.require(chunk.offset + chunk.length)
    this.#unclaimed -= chunk.length
    if (this.#unclaimed < 0 || chunk.length < elementCount(chunk.sizes) * chunk.type.elementBytes) throw mismatch(chunk)
  }

  async open(chunk: Described): Promise<ReadRange> {
    const part = this.input.part(chunk.offset, chunk.length)
    if (chunk.length === elementCount(chunk.sizes) * chunk.type.elementBytes) return this.#openSafetensors(chunk)
    if (String(await part.view(0, Math.min(4, part.size))) !== 'PK\x03\x04') throw mismatch(chunk)
    const torch = await openZipContainer(part)
    const view = tensorOf(torch.root)
    if (view && 'fault' in view) throw unsupported(`tensor ${quote(chunk.name)} ${view.fault}.`)
    if (view?.dtype !== chunk.type.dtype || !sameShape(view.shape, chunk.sizes)) throw mismatch(chunk)
    // Chunks that lie side by side take turns, so each gathers only its share of a band.
    const share = elementCount(chunk.sizes.slice(1)) / elementCount(chunk.type.shape.slice(1))
    return readLoneView(chunk.name, view, torch, part, Math.max(MIN_GATHER_BYTES, Math.ceil(2 * BAND_BYTES * share)))
  }

  async #openSafetensors(chunk: Described): Promise<ReadRange> {
    if (!this.#safetensors) {
      const { tensors } = await readSafetensors(this.input.part(chunk.offset, this.input.size - chunk.offset))
      this.#safetensors = new Map(tensors.map((tensor) => [tensor.name, tensor]))
    }
    const tensor = this.#safetensors.get(chunk.name)
    if (tensor?.dtype !== chunk.type.dtype || !sameShape(typeOfShard(tensor).shape, chunk.sizes)) throw mismatch(chunk)
    return tensor.read
  }
}

/** A data file, by the name that the metadata gives it. */
export type OpenData = (name: string) => Promise<InputFile>

export class NativeState implements SavedState {
  readonly format = 'distributed'
  readonly values: SavedValue[] = []
  /** By name, the value and the metadata that lists it: one, or without collectives each rank's that has a part. */
  readonly #listed = new Map<string, { value: SavedValue; ranks: Metadata[] }>()
  readonly #files = new Map<string, DataFile>()
  readonly #openData: OpenData
  readonly #replicated = new Set<string>()
  #objects = 0
  describedBytes = 0

  constructor(openData: OpenData) {
    this.#openData = openData
  }

  /** Call it for each file of metadata, lowest rank first. */
  add(bytes: Buffer): void {
    this.describedBytes += bytes.length
    const metadata = new Metadata(bytes)
    this.#objects += metadata.objects
    checkObjects(this.#objects, this.describedBytes)
    for (const value of metadata.values) {
      const known = this.#listed.get(value.name)
      if (!known) {
        this.#listed.set(value.name, { value, ranks: [metadata] })
        this.values.push(value)
      } else if (JSON.stringify(known.value.type) === JSON.stringify(value.type)) known.ranks.push(metadata)
      // That matters only if it is among the weights.
      else
        Object.assign(known.value, { type: { fault: 'differs in shape or dtype between ranks; save it as a DTensor' } })
    }
  }

  async chunksOf(name: string, type: TensorType): Promise<Chunk[]> {
    const chunks: Chunk[] = []
    const holders = new Map<string, Metadata>()
    for (const metadata of this.#listed.get(name)?.ranks ?? []) {
      for (const stored of metadata.chunksOf(name)) {
        const box = `${stored.offsets} ${stored.sizes}`
        if ((holders.get(box) ?? metadata) === metadata) chunks.push(await this.#chunk({ ...stored, name, type }))
        else this.#replicated.add(name)
        if (!holders.has(box)) holders.set(box, metadata)
      }
    }
    return chunks
  }

  async counterOf(name: string): Promise<string | undefined> {
    const listed = this.#listed.get(name)
    if (!listed) return undefined
    const [metadata] = listed.ranks
    const place = listed.value.type ? metadata.chunksOf(name)[0] : metadata.placeOf(name)
    // Eight bytes or fewer are a tensor in safetensors.
    if (!place || place.length <= 8 || place.length > MAX_COUNTER_BYTES) return undefined
    const { input } = await this.#file(place.file)
    return about(input.path, async () => {
      const part = input.part(place.offset, place.length)
      const torch = await openZipContainer(part)
      return counterOf(torch.root, torch, part)
    })
  }

  notes(): string[] {
    if (this.#replicated.size === 0) return []
    return [`Several ranks saved the same part of ${listNames([...this.#replicated])}; took the lowest rank's.`]
  }

  async #file(name: string): Promise<DataFile> {
    const file = this.#files.get(name) ?? new DataFile(await this.#openData(name))
    this.#files.set(name, file)
    return file
  }

  async #chunk(chunk: Described): Promise<Chunk> {
    const file = await this.#file(chunk.file)
    const { path } = file.input
    await about(path, async () => file.claim(chunk))
    const open = async (): Promise<ReadRange> => {
      const read = await about(path, () => file.open(chunk))
      return (offset, length) => about(path, () => read(offset, length))
    }
    return { offsets: chunk.offsets, sizes: chunk.sizes, file: chunk.file, open }
  }
}

async function openData(set: FileSet, folder: string, name: string): Promise<InputFile> {
  if (/[/\\:\p{Cc}]|^\.*$/u.test(name)) {
    throw refusal(`its metadata names the file ${quote(name)}, which is not inside its folder.`)
  }
  const path = join(folder, name)
  try {
    return await about(path, async () => {
      const file = await set.openAmongMany(path)
      checkNoStandIn(await file.copy(0, Math.min(file.size, RECOGNISE_BYTES)))
      return file
    })
  } catch (error) {
    if (!hasCode(error, 'not_found')) throw error
    throw refusal(`its file ${quote(name)} is missing; ${FINISH_OR_COPY}.`)
  }
}

export async function readNative(set: FileSet, folder: string, metadataFiles: string[]): Promise<SavedState> {
  const state = new NativeState((name) => openData(set, folder, name))
  for (const path of metadataFiles.map((name) => join(folder, name))) {
    set.signal?.throwIfAborted()
    await about(path, async () => {
      const bytes = await readSmallFile(path, MAX_PICKLE_BYTES)
      checkNoStandIn(bytes.subarray(0, RECOGNISE_BYTES))
      state.add(bytes)
    })
  }
  return state
}

/** Searches the pickles for the names, which is far quicker than to parse them. */
async function dataFilesNamedIn(metadataPaths: string[]): Promise<Set<string>> {
  const names = new Set<string>()
  for (const path of metadataPaths) {
    const bytes = await about(path, () => readSmallFile(path, MAX_PICKLE_BYTES))
    for (const [name] of bytes.toString('latin1').matchAll(/__\d{1,9}_\d{1,9}\.distcp/g))
      names.add(Buffer.from(name).toString())
  }
  return names
}

/** By the paths and stamps of a checkpoint's metadata, which is too large to read at every scan of a watch. */
const named = new LRUCache<string, Set<string>>({ max: 1024 })

/** A save leaves the files of an earlier one that had more ranks. Those are no part of it. */
export async function withoutLeftovers(parts: string[]): Promise<string[]> {
  const metadata = parts.filter((path) => isMetadataFile(basename(path)))
  if (metadata.length === 0) return parts
  const state = JSON.stringify([metadata, await Promise.all(metadata.map(stampOf))])
  const names = named.get(state) ?? (await dataFilesNamedIn(metadata))
  named.set(state, names)
  return [...parts.filter((path) => names.has(basename(path))), ...metadata]
}
