// One file of a model that is in memory.
import { quote, WeightSyncError } from '../../errors.js'
import { fileOf, isByteFile } from '../../weights/tensors/file-names.js'
import type { TypedTensors } from '../../weights/tensors/tensors.js'
import { listNames } from '../refusals.js'
import { byteFileWriter } from './byte-file.js'
import { type Companions, MANIFEST_FILE, manifestIn } from './manifest.js'

/** It has done with the tensors before it first waits. */
export async function fileIn(tensors: TypedTensors, companions: Companions, path: string): Promise<Uint8Array> {
  const facts = new Map(Object.entries(manifestIn(companions)?.files ?? {}))
  const names = [...tensors.keys()].filter(isByteFile)
  const byPath = new Map(names.map((name) => [facts.get(fileOf(name))?.path ?? fileOf(name), tensors.get(name)?.data]))
  const data = byPath.get(path)
  let file = companions.get(path)
  if (data instanceof Uint8Array)
    await byteFileWriter(path, data.length, async (bytes) => {
      file = new Uint8Array(bytes)
    })(data, 0)
  if (file) return file
  const paths = [...byPath.keys(), ...companions.keys()].filter((each) => each !== MANIFEST_FILE)
  const remedy = String(path).endsWith('.safetensors')
    ? ' Safetensors are in `tensors`, or as files in a `mirror`.'
    : ''
  const known = paths.length > 0 ? listNames(paths) : 'none'
  throw new WeightSyncError('not_found', `This version has no file ${quote(String(path))}. It has ${known}.${remedy}`)
}
