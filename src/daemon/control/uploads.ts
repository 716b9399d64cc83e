// Turns the body of a publish or a contribution into weights that the node can read.
import { WeightSyncError } from '../../errors.js'
import type { UploadRoom } from '../../node/daemon-api.js'
import type { Layout } from '../../weights/tensors/layout.js'
import type { Call } from './call.js'
import { PATCHES } from './frames.js'
import { decodePatches } from './patch-upload.js'
import type { StreamSource } from './stream-source.js'
import { type Decoded, decodeWeights } from './weights-body.js'

/** Where the upload's ties and the head's differ, the node reads a tensor more than once, or two by turns. */
function keepUntied(source: StreamSource, head: Layout): void {
  const [ofGiven, ofHeld] = [new Map<string, string>(), new Map<string, string>()]
  for (const { name, tiedTo: given = name } of source.layout.tensors) {
    if (!head.get(name)) continue
    const held = head.get(name)?.tiedTo ?? name
    const other = ofHeld.get(held) ?? given
    if (other !== given || (ofGiven.get(given) ?? held) !== held) for (const each of [given, other]) source.keep(each)
    ofGiven.set(given, held)
    ofHeld.set(held, given)
  }
}

/** Releases `room` in the end. */
export async function withUpload<T>(
  call: Call,
  { head, ...options }: { since?: string; head?: Layout; spillDir: string; room: UploadRoom },
  use: (upload: Decoded) => Promise<T>,
): Promise<T> {
  let upload: Decoded | undefined
  try {
    const isPatches = call.header('content-type')?.split(';')[0].trim().toLowerCase() === PATCHES
    if (!isPatches && options.since !== undefined) {
      const message = `With \`since\`, send a patch stream, of type ${PATCHES}. If this is the Python client, upgrade it.`
      throw new WeightSyncError('bad_argument', message)
    }
    upload = await (isPatches
      ? decodePatches(call.body, options)
      : decodeWeights(call.body, { ...options, length: call.length }))
    if (head) keepUntied(upload.source, head)
    return await use(upload)
  } finally {
    await Promise.all([upload?.source.close(), options.room.release()])
  }
}
