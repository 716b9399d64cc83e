// Whether weights are those that a record names, and whom to blame if they are not.
import { hasCode, quote, WeightSyncError } from '../../errors.js'
import { checksumOf, sumBlock, sumsAgree } from '../../weights/codecs/checksum.js'
import * as format1 from '../../weights/format-1/xxh3.js'
import { eachBlock, type Pacing } from '../../weights/pacing.js'
import type { Block, Layout } from '../../weights/tensors/layout.js'
import type { BlockSource, VersionSource } from '../../weights/tensors/source.js'
import { nameOf, type SnapshotRecord, type VersionRecord } from '../records/model-records.js'
import { idOf } from '../records/record.js'

export interface Checksum {
  ofBlock(bytes: Uint8Array): bigint
  ofModel(blocks: BigUint64Array): string
}

export const SUMS: Checksum = { ofBlock: sumBlock, ofModel: checksumOf }
export const XXH3: Checksum = { ofBlock: format1.hashBlock, ofModel: format1.checksumOf }

/** The kind of checksum that a record has. */
export const checksumIn = ({ format }: { format: number }): Checksum => (format === 1 ? XXH3 : SUMS)

/** Whether the sums that every holder keeps are enough to check it. */
export const hasSums = (record: { format: number }): boolean => checksumIn(record) === SUMS

export function checkChecksum(actual: string, expected: string, what: string): void {
  if (actual !== expected)
    throw new WeightSyncError('checksum_mismatch', `The weights of ${what} have checksum ${actual}, not ${expected}.`)
}

/** Reads them all. */
export async function readChecksum(source: BlockSource, pacing: Pacing, kind = SUMS): Promise<string> {
  const blocks = new BigUint64Array(source.layout.blocks.length)
  await eachBlock(source.layout, pacing, async (block) => {
    blocks[block.index] = kind.ofBlock(await source.readBlock(block))
  })
  return kind.ofModel(blocks)
}

export function alteredError(tensor: string): WeightSyncError {
  return new WeightSyncError(
    'checksum_mismatch',
    `Something wrote to the live tensor ${quote(tensor)}, which is read-only. Train on a draft() instead.`,
  )
}

/** `sums` are what a run of the source's blocks has just summed to. */
export function checkUnaltered(
  { blockSums }: Pick<VersionSource, 'blockSums'>,
  run: Block,
  sums: BigUint64Array,
): void {
  if (!sumsAgree(sums, blockSums, run.index)) throw alteredError(run.tensor.name)
}

/** The id of the version or snapshot whose pieces, though sound, do not give the weights that were signed. */
export function falseRecordOf(error: unknown): string | undefined {
  return error instanceof WeightSyncError ? (error.details.falseRecord as string | undefined) : undefined
}

export function blaming(record: VersionRecord | SnapshotRecord): (error: unknown) => never {
  return (error) => {
    if (hasCode(error, 'checksum_mismatch', 'malformed', 'truncated')) error.details.falseRecord ??= idOf(record)
    throw error
  }
}

/** Call `finish` after the last block. Until it has passed, the blocks may not be the version's. */
export interface CheckedSource extends VersionSource {
  finish(): Promise<void>
}

/** Judges weights by their blocks, which should be those of `version`, from the pieces of `blamed`. */
export function judgeOf(layout: Layout, version: VersionRecord, blamed: VersionRecord | SnapshotRecord = version) {
  const kind = checksumIn(version)
  const blockSums = new BigUint64Array(layout.blocks.length)
  const signed = hasSums(version) ? blockSums : blockSums.slice()
  return {
    blockSums,
    blame: blaming(blamed),
    see({ index }: Block, bytes: Uint8Array, sum = sumBlock(bytes)): void {
      blockSums[index] = sum
      if (signed !== blockSums) signed[index] = kind.ofBlock(bytes)
    },
    check: (): void => checkChecksum(kind.ofModel(signed), version.checksum, nameOf(version)),
  }
}

export function checked(
  source: BlockSource & Pick<CheckedSource, 'finish'>,
  version: VersionRecord,
  blamed?: SnapshotRecord,
): CheckedSource {
  const { layout } = source
  const { blockSums, blame, see, check } = judgeOf(layout, version, blamed)
  return {
    layout,
    blockSums,
    async readBlock(block) {
      const bytes = await source.readBlock(block).catch(blame)
      see(block, bytes)
      return bytes
    },
    finish: () => source.finish().then(check).catch(blame),
  }
}
