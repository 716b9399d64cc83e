// The two ways in which torch.save wraps a pickle and its storages.
import { formatBytes, hasCode } from '../../errors.js'
import type { FileBytes } from '../input-file.js'
import { damaged, foreign, unsupported } from '../refusals.js'
import { MAX_PICKLE_BYTES, overLimit, type Unpickled, unpickle } from './pickle.js'
import { itemsOf, lookUp } from './python-values.js'
import type { Storage, TorchFile } from './storage.js'
import { parseStorageId } from './torch-tensor.js'
import { readZipDirectory, ZipEntry } from './zip.js'

const LEGACY_MAGIC = 0x1950a86a20f9469cfc6cn
const BIG_ENDIAN = 'it was saved on a big-endian machine; load it in PyTorch and save it as safetensors.'

export async function openZipContainer(file: FileBytes): Promise<TorchFile> {
  const records = await readZipDirectory(file)
  const pickle = [...records.values()].find(({ name }) => /^[^/]*\/data\.pkl$/.test(name))
  if (!pickle) throw foreign('it is a zip archive, but not one from torch.save; unpack it first.')
  const folder = pickle.name.slice(0, -'data.pkl'.length)
  if (records.has(`${folder}constants.pkl`)) {
    throw foreign('it is a TorchScript archive; save torch.jit.load(path).state_dict() instead.', true)
  }
  if (pickle.size > MAX_PICKLE_BYTES) throw overLimit(formatBytes(MAX_PICKLE_BYTES))

  // torch.serialization.set_crc32_options(False) leaves every CRC at zero.
  const hasCrcs = [...records.values()].some(({ crc }) => crc !== 0)
  const entries = new Map<string, Storage>()
  const entry = (name: string): Storage | undefined => {
    const record = records.get(folder + name)
    if (record && !entries.has(name)) entries.set(name, new ZipEntry(file, record, hasCrcs))
    return entries.get(name)
  }
  const whole = async (storage: Storage): Promise<Buffer> => Buffer.from(await storage.stream(0, storage.bytes))

  const byteOrder = entry('byteorder')
  if (byteOrder?.bytes === 3 && String(await whole(byteOrder)) === 'big') throw unsupported(BIG_ENDIAN)
  return {
    format: 'pytorch',
    root: unpickle(await whole(entry('data.pkl') as Storage)).value,
    notes: hasCrcs ? [] : ['The file was saved without CRCs, so damage to it cannot be seen.'],
    storage: (key) => entry(`data/${key}`),
  }
}

function legacyPickles(bytes: Buffer): { main: Unpickled; keys: Unpickled } {
  const magic = unpickle(bytes)
  if (magic.value !== LEGACY_MAGIC) {
    throw foreign('it is a plain pickle, not a file from torch.save; load it in Python and save it with torch.save.')
  }
  const system = unpickle(bytes, unpickle(bytes, magic.end).end)
  if (lookUp(system.value, 'little_endian') === false) throw unsupported(BIG_ENDIAN)
  const main = unpickle(bytes, system.end)
  return { main, keys: unpickle(bytes, main.end) }
}

/** Nothing says where the pickles end, so this reads ever more of the file until they do. */
async function readLegacyPickles(file: FileBytes): Promise<ReturnType<typeof legacyPickles>> {
  for (let length = MAX_PICKLE_BYTES / 256; ; length *= 4) {
    try {
      return legacyPickles(await file.copy(0, Math.min(length, file.size)))
    } catch (error) {
      if (!hasCode(error, 'truncated') || length >= file.size) throw error
      if (length === MAX_PICKLE_BYTES) throw overLimit(formatBytes(MAX_PICKLE_BYTES))
    }
  }
}

/** Five pickles, of which the last lists the storages; then for each, its element count as a u64 and its bytes. */
export async function openLegacyContainer(file: FileBytes): Promise<TorchFile> {
  const { main, keys } = await readLegacyPickles(file)
  const ids = new Map(main.persistentIds.map(parseStorageId).map((id) => [id?.key, id]))
  const storages = new Map<string, Storage>()
  let position = keys.end
  for (const key of itemsOf(keys.value)) {
    const id = typeof key === 'string' ? ids.get(key) : undefined
    if (!id || storages.has(id.key)) throw damaged('it lists a storage that no tensor describes')
    if (Number((await file.copy(position, 8)).readBigUInt64LE()) !== id.count) {
      throw damaged('the two sizes of a storage disagree')
    }
    const start = position + 8
    const bytes = id.count * id.elementBytes
    position = start + bytes
    file.require(position)
    const read: Storage['read'] = (offset, length) => file.view(start + offset, length)
    storages.set(id.key, { bytes, read, stream: read })
  }
  return { format: 'pytorch-legacy', root: main.value, notes: [], storage: (key) => storages.get(key) }
}
