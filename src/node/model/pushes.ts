import { toWeightSyncError } from '../../errors.js'
import { parsePayload } from '../../framing/payload.js'
import { checkName } from '../../history/records/names.js'
import { nameField } from '../../history/records/record.js'
import type { Responder } from '../../streams/handler.js'
import type { Pacing } from '../../weights/pacing.js'
import { hashPayload } from '../publish/push-proposal.js'
import type { Models } from './models.js'

/** Takes a pushed payload to the model that it names, and gives what its ack should say. */
export async function takePush(
  models: Models,
  bytes: Uint8Array,
  peer: string,
  pacing: Required<Pick<Pacing, 'clock' | 'signal'>>,
): Promise<Awaited<ReturnType<Responder['push']>> & { model?: string }> {
  const payload = parsePayload(bytes)
  const { model } = payload
  try {
    checkName(model, 'model')
    const push = { peer, hash: await hashPayload(bytes, pacing) }
    const { seq, id } = await models.useToPublish(model, ({ publisher }) =>
      publisher.push(payload, push, pacing.signal),
    )
    return { version: { model, seq, id } }
  } catch (cause) {
    const error = toWeightSyncError(cause)
    const { seq, id } = error.details
    return {
      error,
      model: nameField.safeParse(model).data,
      version: error.code === 'pending' ? { model, seq: Number(seq), id: String(id) } : null,
    }
  }
}
