import type { Contents } from './checkpoint.js'
import type { InputFile } from './input-file.js'
import { RECOGNISE_BYTES, recognise } from './recognise.js'
import { unsupported } from './refusals.js'
import { readSafetensors } from './safetensors-file.js'

export async function readFileContents(file: InputFile): Promise<Contents> {
  const kind = recognise(await file.copy(0, Math.min(file.size, RECOGNISE_BYTES)))
  if (kind !== 'safetensors') throw unsupported('only safetensors files can be read so far.')
  return readSafetensors(file)
}
