// An upload whose sender learns of its tensors one by one. docs/control-api.md has the format.
import {
  LENGTH_BYTES,
  MAX_HEADER_BYTES,
  parseSafetensorsHeader,
  type SafetensorsHeader,
} from '../../checkpoints/safetensors-header.js'
import { quote, WeightSyncError } from '../../errors.js'
import { Layout, type TensorSpec } from '../../weights/tensors/layout.js'
import type { TensorSource } from '../../weights/tensors/source.js'
import { SPILL_BYTES, type Spill, SpillFile } from './spill-file.js'
import type { TensorBytes } from './stream-source.js'

const MAX_PART_HEADER_BYTES = 1024 * 1024

export interface ClosableSource extends TensorSource {
  close(): Promise<void>
}

async function take(reader: TensorBytes, target: Uint8Array): Promise<Uint8Array> {
  if ((await reader.fill(target)) === target.length) return target
  throw new WeightSyncError(
    'truncated',
    'The body ends before the 8 zero bytes that follow its last part. Send it whole.',
  )
}

async function* partsOf(reader: TensorBytes, first: SafetensorsHeader): AsyncGenerator<SafetensorsHeader> {
  yield first
  for (let total = 0; ; ) {
    const length = Number(Buffer.from(await take(reader, new Uint8Array(LENGTH_BYTES))).readBigUInt64LE())
    if (length === 0) break
    total += length
    if (length > MAX_PART_HEADER_BYTES || total > MAX_HEADER_BYTES) {
      const message = 'After the first part, a header can be at most 1 MiB, and all together 100 MB.'
      throw new WeightSyncError('too_large', `${message} Put metadata and files in the first.`)
    }
    const part = parseSafetensorsHeader(await take(reader, new Uint8Array(length)))
    if (Object.keys(part.metadata).length > 0 || part.step !== undefined) {
      throw new WeightSyncError('malformed', 'Only the first part can have metadata, files or a step. Move them there.')
    }
    yield part
  }
  if ((await reader.fill(new Uint8Array(1))) > 0) {
    throw new WeightSyncError('malformed', 'The body goes on after the 8 zero bytes that end it. Send them last.')
  }
}

/** Reads to the end, into a temporary file: a version cannot begin before its layout is known. */
export async function readParts(reader: TensorBytes, first: SafetensorsHeader, spill: Spill): Promise<ClosableSource> {
  const file = new SpillFile(spill.dir)
  const specs = new Map<string, TensorSpec>()
  const starts = new Map<string, number>()
  let scratch = new Uint8Array(SPILL_BYTES)
  let end = 0
  try {
    for await (const { layout, offsets, dataBytes } of partsOf(reader, first)) {
      for (const spec of layout.tensors) {
        if (specs.has(spec.name))
          throw new WeightSyncError('bad_tensor', `Two tensors are named ${quote(spec.name)}. Rename one.`)
        specs.set(spec.name, spec)
        starts.set(spec.name, end + (offsets.get(spec.tiedTo ?? spec.name) as number))
      }
      await spill.take?.(dataBytes)
      for (let done = 0; done < dataBytes; done += SPILL_BYTES) {
        await file.write(await take(reader, scratch.subarray(0, Math.min(SPILL_BYTES, dataBytes - done))), end + done)
      }
      end += dataBytes
    }
    return {
      layout: new Layout(specs.values()),
      read(name, offset, length) {
        if (scratch.length < length) scratch = new Uint8Array(length)
        return file.read(scratch.subarray(0, length), (starts.get(name) as number) + offset)
      },
      close: () => file.close(),
    }
  } catch (error) {
    await file.close()
    throw error
  }
}
