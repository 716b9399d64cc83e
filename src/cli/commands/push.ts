import { createReadStream } from 'node:fs'
import { mkdtemp, rm, stat } from 'node:fs/promises'
import { tmpdir } from 'node:os'
import { join } from 'node:path'
import { buffer } from 'node:stream/consumers'
import { about } from '../../checkpoints/refusals.js'
import { writeCheckpoint } from '../../checkpoints/write.js'
import { formatBytes, hasCode, quote, WeightSyncError } from '../../errors.js'
import type { Ack } from '../../framing/ack.js'
import { MAGIC } from '../../framing/spfc-fields.js'
import { nameVersion } from '../../node/sinks/sink.js'
import { call } from '../client.js'
import type { Context } from '../context.js'
import { withCheckpoint } from '../weights-input.js'

async function send(context: Context, address: string, path: string): Promise<Ack> {
  const { dir, out, signal } = context
  const { size: length } = await stat(path)
  async function* chunks(): AsyncGenerator<Uint8Array> {
    let done = 0
    for await (const chunk of createReadStream(path, { highWaterMark: 1024 * 1024 })) {
      done += chunk.length
      if (done > length) break
      out.progress({ phase: 'write', done, total: length }, 'Sending')
      yield chunk
    }
    if (done !== length) throw new WeightSyncError('busy', `${quote(path)} changed while it was being sent. Try again.`)
  }
  try {
    return await call<Ack>(context, 'POST push', { query: { address }, body: { length, chunks: chunks() }, slow: true })
  } catch (error) {
    // Only if no daemon was ever reached: one that went away may have sent the frame.
    if (!hasCode(error, 'no_daemon') || error.details.reached) throw error
    const { pushFromFolder } = await import('../../node/without-daemon.js')
    return pushFromFolder(dir, address, length, chunks(), { signal })
  }
}

/** Returns false if the file is no checkpoint at all: it then goes as it is, and the peer's ack says so. */
async function encode(context: Context, path: string, target: string, name: string | undefined): Promise<boolean> {
  let opened = false
  try {
    await withCheckpoint(context, path, { bytes: false, weightsOnly: true }, async (checkpoint) => {
      opened = true
      context.out.note(...checkpoint.notes)
      const { step, metadata, format } = checkpoint
      const model = name ?? checkpoint.model
      if (!model) throw new WeightSyncError('bad_argument', `${quote(path)} names no model. Name one with --model.`)
      const options = { model, step, metadata, signal: context.signal }
      await writeCheckpoint(target, checkpoint, { ...options, spfcVersion: format === 'spfc1' ? 1 : 2 })
    })
    return true
  } catch (error) {
    const foreign = !opened && name === undefined && hasCode(error, 'unsupported_checkpoint')
    if (!foreign || !(await stat(path)).isFile()) throw error
    return false
  }
}

async function isSpfc(path: string): Promise<boolean> {
  if (!(await stat(path)).isFile()) return false
  return (await buffer(createReadStream(path, { end: MAGIC.length - 1 }))).equals(MAGIC)
}

async function sendAny(context: Context, address: string, path: string, model: string | undefined): Promise<Ack> {
  if (model === undefined && (await about(path, () => isSpfc(path)))) return send(context, address, path)
  const scratch = await mkdtemp(join(tmpdir(), 'weightsync-push-'))
  try {
    const encoded = join(scratch, 'payload.spfc')
    return await send(context, address, (await encode(context, path, encoded, model)) ? encoded : path)
  } finally {
    await rm(scratch, { recursive: true, force: true })
  }
}

export async function push(
  context: Context,
  address: string,
  path: string,
  options: { model?: string },
): Promise<void> {
  const ack = await sendAny(context, address, path, options.model)
  const made = ack.version ? `, and ${quote(ack.version.model)} is at ${nameVersion(ack.version)}` : ''
  context.out.result(ack, ack.applied ? `The peer applied ${formatBytes(ack.bytes_received)}${made}.` : [])
  if (ack.applied) return
  context.out.note(`error: The peer did not apply it: ${ack.error} [${ack.code}]`)
  process.exitCode = 1
}
