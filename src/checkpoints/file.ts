import { hasCode } from '../errors.js'
import { openSpfc } from '../framing/spfc-read.js'
import type { Contents } from './checkpoint.js'
import type { InputFile } from './input-file.js'
import { readPyTorch } from './pytorch/read.js'
import { type FileKind, RECOGNISE_BYTES, recognise } from './recognise.js'
import { refusal, unsupported } from './refusals.js'
import { readSafetensors } from './safetensors-file.js'

async function readSpfc(file: InputFile): Promise<Contents> {
  try {
    const { format, model, step, metadata, layout, source } = await openSpfc(file.size, file.view.bind(file))
    const tensors = layout.tensors.map((spec) => ({ ...spec, read: source.read.bind(source, spec.name) }))
    return { format: `spfc${format}`, tensors, model, step, metadata, notes: [] }
  } catch (error) {
    if (!hasCode(error, 'unsupported_checkpoint')) throw error
    throw unsupported(
      'it is an SPFC delta, not a checkpoint; `weightsync push` sends it to a node that holds its base.',
    )
  }
}

export async function kindOf(file: InputFile): Promise<FileKind> {
  return recognise(await file.copy(0, Math.min(file.size, RECOGNISE_BYTES)))
}

/** The weights in one file. */
export async function readWeightsFile(file: InputFile, key: string | undefined): Promise<Contents> {
  const kind = await kindOf(file)
  if (kind === 'zip' || kind === 'pickle') return readPyTorch(file, kind, key)
  if (kind === 'json') throw refusal('it is JSON text, not weights; check the download, or give the model folder.')
  if (key !== undefined) throw refusal('only PyTorch files have keys to choose from; leave out --key.', 'bad_argument')
  return kind === 'spfc' ? readSpfc(file) : readSafetensors(file)
}
