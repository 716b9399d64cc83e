// What torch.distributed.checkpoint calls its files.
import { listNames, refusal } from '../refusals.js'

export const METADATA_FILE = '.metadata'
/** Each rank writes its own when the save uses no collectives. */
const RANK_METADATA = /^__(\d+)\.metadata$/
const UNFINISHED_METADATA = /^(__\d+)?\.metadata\.tmp$/
/** The rank, counted from 1, and then which file of how many. */
const RANK_SHARD = /^shard-(\d{5,9})-model-(\d{5,9})-of-(\d{5,9})\.safetensors$/

export const FINISH_OR_COPY = 'let its writer finish, or copy the whole folder again'

export const isDataFile = (name: string): boolean => name.endsWith('.distcp')
export const isMetadataFile = (name: string): boolean => name === METADATA_FILE || RANK_METADATA.test(name)
export const isRankShard = (name: string): boolean => RANK_SHARD.test(name)
/** One such file makes its folder a distributed checkpoint, whole or not. */
export const isDistributedPart = (name: string): boolean => isDataFile(name) || isRankShard(name)

export function shardNumbers(name: string): { rank: number; file: number; of: number } {
  const [rank, file, of] = (RANK_SHARD.exec(name) ?? []).slice(1).map(Number)
  return { rank, file, of }
}

/** The first number from `first` to `last` that is not among `numbers`. */
function firstMissing(numbers: number[], first: number, last: number): number | undefined {
  const present = new Set(numbers)
  let number = first
  while (present.has(number)) number++
  return number <= last ? number : undefined
}

const highest = (numbers: number[]): number => numbers.reduce((a, b) => Math.max(a, b), 0)

/** PyTorch writes the metadata last, and prefers the common file to the ranks' own. */
function metadataAmong(names: readonly string[]): string[] {
  const unfinished = names.find((name) => UNFINISHED_METADATA.test(name))
  if (unfinished !== undefined) {
    throw refusal(
      `its save is not finished, since ${listNames([unfinished])} is still there; let it end, or save again.`,
      'truncated',
    )
  }
  if (names.includes(METADATA_FILE)) return [METADATA_FILE]
  const ranks = names.flatMap((name) => RANK_METADATA.exec(name)?.[1] ?? []).map(Number)
  const last = highest(names.map((name) => Number(/^__(\d+)(_\d+\.distcp|\.metadata)$/.exec(name)?.[1] ?? 0)))
  const missing = firstMissing(ranks, 0, last)
  if (missing === undefined) return Array.from({ length: last + 1 }, (_, rank) => `__${rank}.metadata`)
  const lacking = ranks.length > 0 ? `__${missing}.metadata` : `the hidden file ${METADATA_FILE}`
  throw refusal(
    `it is a distributed checkpoint without ${lacking}, which is written last; ${FINISH_OR_COPY}.`,
    'truncated',
  )
}

function checkShardNumbers(shards: string[]): void {
  const numbers = shards.map(shardNumbers)
  const other = numbers.findIndex(({ of }) => of !== numbers[0].of)
  if (other >= 0) {
    throw refusal(`it holds shards of two saves (${listNames([shards[0], shards[other]])}); remove the older save's.`)
  }
  const ranks = numbers.map(({ rank }) => rank)
  const rank = firstMissing(ranks, 1, highest(ranks))
  const file = firstMissing(
    numbers.map(({ file }) => file),
    1,
    numbers[0].of,
  )
  if (rank === undefined && file === undefined) return
  const padded = (number: number | undefined): string => (number === undefined ? '*' : String(number).padStart(5, '0'))
  const pattern = `shard-${padded(rank)}-model-${padded(rank === undefined ? file : undefined)}-of-${padded(numbers[0].of)}`
  throw refusal(`it is a distributed checkpoint without ${pattern}.safetensors; ${FINISH_OR_COPY}.`, 'truncated')
}

export interface DistributedFiles {
  /** Empty in the safetensors form. */
  metadata: string[]
  /** In the native form, some may be left from an older save. */
  data: string[]
}

/** Of a folder that has such a part among its `names`. Throws if those show that it is not whole. */
export function distributedFiles(names: readonly string[]): DistributedFiles {
  const [data, shards] = [names.filter(isDataFile).sort(), names.filter(isRankShard).sort()]
  if (data.length > 0) return { metadata: metadataAmong(names), data }
  checkShardNumbers(shards)
  return { metadata: [], data: shards }
}
