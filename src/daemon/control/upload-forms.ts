// The forms that an upload can take: one safetensors file, the changes since a version, or parts.
import { z } from 'zod'
import { WeightSyncError } from '../../errors.js'
import type { UploadRoom } from '../../node/daemon-api.js'
import type { TensorSource } from '../../weights/tensors/source.js'
import type { Call } from './call.js'
import { QUERIES } from './parameters.js'
import { type ClosableSource, readParts } from './parts-source.js'
import { PatchReader } from './patch-reader.js'
import { StreamSource, type TensorBytes } from './stream-source.js'
import { type BodyFacts, decodeHeader, decodeWeights } from './weights-body.js'

const form = {
  since: z
    .string()
    .regex(/^[0-9a-f]{64}$/, { error: 'it must be the full id of a version' })
    .optional(),
  parts: QUERIES.publish.shape.partial,
}

export const UPLOAD_QUERIES = {
  publish: z.strictObject({ ...QUERIES.publish.shape, ...form }),
  contribute: z.strictObject({ ...QUERIES.contribute.shape, ...form }),
}

export interface UploadForm {
  /** Where the bytes after the first header come from, if not from the body. */
  ring?: TensorBytes
  /** The version that `since` names. */
  since?: TensorSource
  parts?: boolean
}

/** The caller closes `source`. */
export async function decodeUpload(
  call: Pick<Call, 'body' | 'length'>,
  { ring, since, parts }: UploadForm,
  { dir, room }: { dir: string; room?: UploadRoom },
): Promise<BodyFacts & { source: ClosableSource }> {
  if (!since && !parts) return decodeWeights(call.body, { length: call.length, spillDir: dir, room, ring })
  if (since && parts) throw new WeightSyncError('bad_argument', 'An upload cannot have both `since` and `parts`.')
  const { header, facts } = await decodeHeader(call.body, room)
  const [rest, spill] = [ring ?? call.body, { dir, take: room?.takeDisk }]
  if (!since) return { ...facts, source: await readParts(rest, header, spill) }
  const { layout, offsets } = header
  return { ...facts, source: new StreamSource(new PatchReader(rest, layout, offsets, since), layout, offsets, spill) }
}
