// What a pushed SPFC payload proposes.

import { createHash } from 'node:crypto'
import { quote, WeightSyncError } from '../../errors.js'
import type { Payload } from '../../framing/payload.js'
import { checkChecksum, readChecksum, XXH3 } from '../../history/content/checks.js'
import { withDeltas } from '../../history/content/delta.js'
import { type Pacing, timeSlicer } from '../../weights/pacing.js'
import { fitByName, nameByPosition } from '../../weights/tensors/fit.js'
import { type Block, formatShape, type Layout, sameShape, type TensorSpec } from '../../weights/tensors/layout.js'
import { blocksOf, scanOf, type TensorSource } from '../../weights/tensors/source.js'
import type { Loaded } from '../replica/holder.js'
import { encodeStep } from '../replica/public-version.js'
import { checkMetadata, type Proposal } from './proposal.js'
import type { Push } from './recent-pushes.js'

const HASH_SLICE_BYTES = 2 ** 20
const REMEDY = 'A push cannot change the layout; `weightsync publish --new-layout` can.'

export async function hashPayload(bytes: Uint8Array, pacing: Pacing): Promise<string> {
  const hash = createHash('sha256')
  const breathe = timeSlicer(pacing)
  for (let offset = 0; offset < bytes.length; offset += HASH_SLICE_BYTES) {
    hash.update(bytes.subarray(offset, offset + HASH_SLICE_BYTES))
    await breathe()
  }
  return hash.digest('hex')
}

/** The sender of SPFC 1 knows no names, so a refusal gives the tensor's position too. */
function byPosition(head: Layout, given: TensorSource): TensorSource {
  const named = nameByPosition(given, head.tensors)
  const { tensors } = given.layout
  for (const [index, { name, dtype, shape }] of named.layout.tensors
    .map(({ name }) => head.get(name) as TensorSpec)
    .entries()) {
    if (dtype !== 'F32') {
      throw new WeightSyncError(
        'layout_mismatch',
        `SPFC 1 holds only F32, and the model's tensor ${quote(name)} is ${dtype}. Push SPFC 2.`,
      )
    }
    if (sameShape(shape, tensors[index].shape)) continue
    throw new WeightSyncError(
      'shape_mismatch',
      `Tensor ${index} (${quote(name)}) has shape ${formatShape(tensors[index].shape)} in the payload, and ${formatShape(shape)} in the model. ${REMEDY}`,
    )
  }
  return named
}

async function contentOf(
  payload: Payload,
  live: Loaded | undefined,
  pacing: Pacing,
): Promise<Pick<Proposal, 'source' | 'check'>> {
  if (payload.kind === 'checkpoint') {
    if (!live) return { source: blocksOf(payload.source) }
    const given = payload.format === 1 ? byPosition(live.source.layout, payload.source) : payload.source
    return { source: blocksOf(fitByName(live.source, given, { remedy: REMEDY }).source) }
  }
  if (!live)
    throw new WeightSyncError(
      'wrong_base',
      `There is no model ${quote(payload.model)} here for the delta to patch. Push a checkpoint first.`,
    )
  const head = live.source
  fitByName(head, { layout: payload.layout, read: head.read }, { remedy: REMEDY })
  const isNamed = payload.base === live.version.checksum
  const base = isNamed ? payload.base : await readChecksum(blocksOf(scanOf(head)), pacing, XXH3)
  if (payload.base !== base) {
    throw new WeightSyncError(
      'wrong_base',
      `The delta's base has checksum ${payload.base}, but the head, version ${live.version.seq}, has ${base} as SPFC counts it. Push a checkpoint, or a delta from the head.`,
    )
  }
  if (String(payload.layout.owners.map(({ name }) => name)) !== String(head.layout.owners.map(({ name }) => name))) {
    throw new WeightSyncError(
      'layout_mismatch',
      "The delta's tensors are not ordered and tied as the model's are. Push a checkpoint.",
    )
  }
  const entries = new Map(payload.entries.map((entry) => [entry.block, entry]))
  const take = async (block: number) => entries.get(block)
  const patched = withDeltas(blocksOf(scanOf(head)), [{ entries: { take, finish: async () => {} } }])
  const hashes = new BigUint64Array(head.layout.blocks.length)
  const readBlock = async (block: Block): Promise<Uint8Array> => {
    const bytes = await patched.readBlock(block)
    hashes[block.index] = XXH3.ofBlock(bytes)
    return bytes
  }
  const check = (): void => checkChecksum(XXH3.ofModel(hashes), payload.checksum, 'the result')
  return { source: { layout: head.layout, readBlock }, check }
}

export async function proposePush(
  payload: Payload,
  push: Push,
  live: Loaded | undefined,
  pacing: Pacing,
): Promise<Proposal> {
  const { metadata, step } = payload
  checkMetadata(metadata)
  return {
    ...(await contentOf(payload, live, pacing)),
    allowNonFinite: metadata.allowNonFinite === 'true',
    facts: () => ({ step: encodeStep(step), metadata: { ...metadata }, push }),
  }
}
