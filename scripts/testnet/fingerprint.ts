import { openCheckpoint } from '../../src/checkpoints/open.js'
import { writeCheckpoint } from '../../src/checkpoints/write.js'
import { withVersion } from '../../src/cli/weights-input.js'
import { sha256 } from '../../src/history/records/record.js'
import { digestTensors } from '../../src/history/verify/attestation.js'
import type { TensorSource } from '../../src/weights/tensors/source.js'
import { type Daemon, MODEL } from './daemon.js'

/** A SHA-256 over every tensor's name, dtype, shape and bytes. It owes nothing to the checksum that nodes compare. */
export async function fingerprintOf(source: TensorSource, signal: AbortSignal): Promise<string> {
  const digests = await digestTensors(source, { signal })
  return sha256(Buffer.from(JSON.stringify(digests.map((each) => [each.name, each.dtype, each.shape, each.sha256]))))
}

export interface Exported {
  node: string
  seq: number
  path: string
  fingerprint: string
}

/** Exports the daemon's live version to a file beside its folder, and reads that file back. */
export async function exportFrom({ name, context }: Daemon): Promise<Exported> {
  const { dir, signal } = context
  const path = `${dir}.safetensors`
  const seq = await withVersion(context, MODEL, {}, async ({ source, version }) => {
    await writeCheckpoint(path, source, { signal })
    return version.seq
  })
  const file = await openCheckpoint(path, { signal, keepPrefixes: true })
  return { node: name, seq, path, fingerprint: await fingerprintOf(file, signal).finally(() => file.close()) }
}
