import type { Dirent } from 'node:fs'
import { readdir, readlink, realpath, stat } from 'node:fs/promises'
import { basename, dirname, join, resolve, sep } from 'node:path'
import { formatBytes } from '../errors.js'
import { CompanionNames, MAX_COMPANION_BYTES, MAX_COMPANIONS } from './companions.js'
import { looksLikeWeights } from './folder.js'
import { readSmallFile } from './input-file.js'
import { about, listNames } from './refusals.js'

const WANTED =
  /\.(json|txt|model|jinja|tiktoken|spm|bpe|codes|vocab|ya?ml|toml|py|md)$|\.model\.v\d+$|^(license|notice)$/i
const UNWANTED = /\.index(\.\w+)?\.json$|^(trainer_state\.json|zero_to_\w+\.py)$/
const UNWANTED_FOLDER =
  /^(runs|logs|wandb|lightning_logs|node_modules|__pycache__|onnx|openvino|coreml|global_step\d+)$/
const MAX_DEPTH = 2
const MAX_FOLDERS = 256

const REASONS = {
  size: `a version carries at most ${MAX_COMPANIONS} companion files, of ${formatBytes(MAX_COMPANION_BYTES)} together`,
  name: 'not every system could write such a name',
  link: 'a link that is broken or leads outside the folder is not followed',
  weights: 'a subfolder with weights is a checkpoint of its own',
}

type Skip = (reason: keyof typeof REASONS, name: string) => void

interface Candidate {
  name: string
  size: number
  depth: number
}

/** A downloaded folder could link to any private file, which would then be sent to peers. A hub cache links to blobs. */
async function mayFollow(root: string, link: string): Promise<boolean> {
  const target = await realpath(link).catch(() => undefined)
  if (target === undefined) return false
  if (target.startsWith(root + sep)) return true
  const snapshots = link.lastIndexOf(`${sep}snapshots${sep}`)
  const blob = resolve(dirname(link), await readlink(link))
  return snapshots > 0 && snapshots < root.length && dirname(blob) === join(link.slice(0, snapshots), 'blobs')
}

async function listCandidates(root: string, weightsPath: string, skip: Skip): Promise<Candidate[]> {
  const found: Candidate[] = []
  const queue = [{ prefix: '', depth: 0 }]
  for (const { prefix, depth } of queue) {
    const entries: Dirent[] = await readdir(join(root, prefix), { withFileTypes: true }).catch(() => [])
    if (depth > 0 && entries.some(({ name }) => looksLikeWeights(name))) {
      if (dirname(weightsPath) !== resolve(root, prefix)) skip('weights', prefix)
      continue
    }
    for (const entry of entries.sort((a, b) => (a.name < b.name ? -1 : 1))) {
      const name = prefix + entry.name
      if (entry.name.startsWith('.')) continue
      if (entry.isDirectory()) {
        if (UNWANTED_FOLDER.test(entry.name) || depth === MAX_DEPTH) continue
        if (queue.length > MAX_FOLDERS) skip('size', `${name}/`)
        else queue.push({ prefix: `${name}/`, depth: depth + 1 })
      } else if (WANTED.test(entry.name) && !UNWANTED.test(entry.name)) {
        if (entry.isSymbolicLink() && !(await mayFollow(root, join(root, name)))) {
          skip('link', name)
          continue
        }
        const stats = await stat(join(root, name)).catch(() => undefined)
        if (stats?.isFile()) found.push({ name, size: stats.size, depth })
      }
    }
  }
  return found
}

/**
 * A folder's config, tokenizer and the like, by name. They always pass `checkCompanions`: when there are too many,
 * those nearest the top and then the smallest are kept, and `notes` names the rest.
 */
export async function collectCompanions(
  folder: string,
  weightsPath: string,
  notes: string[],
): Promise<Map<string, Uint8Array>> {
  const skipped = new Map<keyof typeof REASONS, string[]>()
  const skip: Skip = (reason, name) => {
    if (!skipped.get(reason)?.push(name)) skipped.set(reason, [name])
  }
  const root = await realpath(folder)
  const candidates = await listCandidates(root, join(await realpath(dirname(weightsPath)), basename(weightsPath)), skip)
  const names = new CompanionNames()
  const files: [string, Uint8Array][] = []
  let room = MAX_COMPANION_BYTES
  for (const { name, size } of candidates.sort((a, b) => a.depth - b.depth || a.size - b.size)) {
    if (size > room || files.length === MAX_COMPANIONS) skip('size', name)
    else if (names.claim(name)) skip('name', name)
    else {
      const bytes = await about(join(folder, name), () => readSmallFile(join(root, name), room))
      files.push([name, new Uint8Array(bytes.buffer, bytes.byteOffset, bytes.length)])
      room -= bytes.length
    }
  }
  for (const [reason, names] of skipped) notes.push(`Left out ${listNames(names)}: ${REASONS[reason]}.`)
  return new Map(files.sort(([a], [b]) => (a < b ? -1 : 1)))
}
