// Only a whole checkpoint goes live. It is refused on the evidence that its folder has, and never for a lack of it.
import { existsSync } from 'node:fs'
import { readdir, stat } from 'node:fs/promises'
import { basename, dirname, join, resolve } from 'node:path'
import { quote } from '../../errors.js'
import { isSlice, type StoredTensor } from '../checkpoint.js'
import { MAX_COMPANION_BYTES } from '../companions.js'
import { FINISH_OR_COPY, isRankShard } from '../distributed/file-names.js'
import { withoutLeftovers } from '../distributed/native.js'
import { type FileSet, readSmallFile } from '../input-file.js'
import { decodeText, parsePythonJson } from '../json-text.js'
import { about, listNames, refusal } from '../refusals.js'
import { shardsOf } from '../sharded.js'
import * as kinds from '../tree/file-kinds.js'
import { matcher, namesExactly, type Patterns } from '../tree/list.js'
import type { Tree } from '../tree/read.js'
import { shortfall } from './config-sizes.js'
import { checkCompanion, checkFormat } from './formats.js'
import { checkOneSave } from './times.js'

/** A file that was read, an index with its shards, or a distributed checkpoint. */
export interface Source {
  path: string
  /** With the index or the metadata. */
  parts: string[]
  /** None if it travels as bytes. */
  tensors?: StoredTensor[]
  /** The folder whose config describes it. */
  home?: string
  isDistributed?: boolean
}

/** Unlike `fold-1-of-5.pt`, a shard's numbers are padded. */
const COUNTED = /-\d+-of-(0\d+)((?:\.\w+)+)$/

const part = (cause: string): Error =>
  refusal(`it is only a part of a model: ${cause}. To take a part on purpose, pass --partial.`)

/** By the names of the files beside it. `sent` are all that travel. */
async function checkSiblings({ path, parts, tensors }: Source, sent: string[]): Promise<void> {
  if (parts.length > 1) return
  const [name, folder] = [basename(path), dirname(resolve(path))]
  const count = Number(COUNTED.exec(name)?.[1] ?? 1)
  const found = sent.filter((other) => other.replace(COUNTED, '$1$2') === join(path).replace(COUNTED, '$1$2'))
  if (found.length < count) throw part(`its name tells of ${count} files; give a folder that has them all`)
  const beside = await readdir(folder).catch((): string[] => [])
  for (const index of sent.length > 1 || kinds.isLibraryFile(name) ? [] : beside.filter(kinds.isIndex)) {
    const shards = await shardsOf(join(folder, index)).catch((): string[] => [])
    if (shards.length > 1 && shards.includes(name))
      throw part(`${quote(index)} lists other shards too; give its folder`)
  }
  const above = /rank/.test(basename(folder)) ? await readdir(dirname(folder)).catch(() => []) : []
  const ranked = beside.filter(isRankShard)
  const shares = [...kinds.rankShares([...beside, ...above]), ...(ranked.length > 1 ? ranked : [])]
  const isShare = shares.includes(name) || shares.includes(basename(folder)) || /^consolidated\.0*[1-9]/.test(name)
  if (tensors && (isShare || tensors.some(isSlice)))
    throw part("its name or header shows it to be one rank's share; merge the ranks with your framework's converter")
}

async function checkConfig({ path, home, tensors = [], isDistributed }: Source, patterns: Patterns): Promise<void> {
  if (home === undefined || /adapter/.test(basename(path))) return
  const isSliced = !!isDistributed && path.endsWith('.safetensors')
  for (const name of ['config.json', 'params.json']) {
    if (matcher(patterns.exclude)(name) || namesExactly(patterns.include)(name)) continue
    const bytes = await readSmallFile(join(home, name), MAX_COMPANION_BYTES).catch(() => undefined)
    const lack = bytes && shortfall(parsePythonJson(decodeText(bytes)), tensors, isSliced)
    const remedy = `bring all its files and merge those of ranks, or if it is whole, pass --include ${name}`
    if (lack) throw part(`by ${name}, ${lack}; ${remedy}`)
  }
}

/** The files that it refers to must travel with it. */
async function checkBytes(set: FileSet, path: string, sent: string[], isPartial: boolean): Promise<void> {
  const { files = [], parts = 1 } = (await checkFormat(await set.openAmongMany(path))) ?? {}
  if (isPartial) return
  if (parts > 1 && !COUNTED.test(path))
    throw part(`its header tells of ${parts} files; give a folder that has them all`)
  for (const [name, size] of files) {
    const other = join(dirname(path), name)
    if (!sent.includes(other)) throw part(`its weights are in ${quote(name)}; give a folder from which that goes too`)
    if ((await stat(other)).size < size)
      throw refusal(`its ${quote(name)} is cut short; ${FINISH_OR_COPY}.`, 'truncated')
  }
}

/** With `partial`, parts may be missing, but those that are there must still be whole and of one save. */
export async function checkWhole(
  set: FileSet,
  { sources, files, folder }: Tree,
  options: Patterns & { partial?: boolean },
): Promise<void> {
  const { partial = false } = options
  for (const [name, bytes] of files) await about(join(folder, name), () => checkCompanion(name, bytes))
  const sent = [...sources.map(({ path }) => join(path)), ...[...files.keys()].map((name) => join(folder, name))]
  for (const source of sources) {
    const { path, parts, tensors, isDistributed } = source
    await about(isDistributed ? dirname(path) : path, async () => {
      const fetching = parts.filter((each) => existsSync(`${each}.aria2`)).map((each) => basename(each))
      if (fetching.length > 0) throw refusal(`aria2 has not finished ${listNames(fetching)}; let it.`, 'truncated')
      if (!tensors) await checkBytes(set, path, sent, partial)
      await checkOneSave(await withoutLeftovers(parts), !isDistributed)
      if (partial) return
      if (!isDistributed && (tensors || kinds.isUnparsedWeights(path) || kinds.looksLikeWeights(basename(path))))
        await checkSiblings(source, sent)
      await checkConfig(source, options)
    })
  }
}
