// Only the model travels: of all that was read, whatever holds a secret stays behind.
import { posix } from 'node:path'
import { quote } from '../../errors.js'
import { fileOf, isByteFile } from '../../weights/tensors/file-names.js'
import type { StoredTensor } from '../checkpoint.js'
import { decodeText } from '../json-text.js'
import { refusal } from '../refusals.js'
import { secretIn } from '../secrets.js'
import { byteFileIn } from './byte-file.js'
import { isNeededToLoad, isUnparsedWeights, looksLikeWeights } from './file-kinds.js'
import { namesExactly, type Patterns } from './list.js'
import type { Tree } from './read.js'

const PART_BYTES = 2 ** 20
/** So that no secret is cut in two. */
const OVERLAP_BYTES = 2 ** 14

/** All of a text is read. Other formats keep their settings before or after their weights. */
async function judgeByteFile(tensor: StoredTensor, path: string): Promise<{ kind?: string; isNeeded: boolean }> {
  const { size, read } = await byteFileIn(tensor)
  const partAt = (offset: number): Promise<Uint8Array> => read(offset, Math.min(PART_BYTES, size - offset))
  const first = await partAt(0)
  const isText = !decodeText(first.subarray(0, 4096)).includes('\0')
  const name = posix.basename(path)
  // What torch.save writes has an entry for each storage, and none if it is only a run's arguments.
  const mayHaveTensors = size > PART_BYTES || Buffer.from(first).includes('/data/0')
  const isNeeded = !isText && mayHaveTensors && (looksLikeWeights(name) || isUnparsedWeights(name))
  let kind = secretIn(first, name)
  for (let end = PART_BYTES; !kind && end < size; end += PART_BYTES - OVERLAP_BYTES) {
    if (!isText) end = Math.max(end, size - PART_BYTES + OVERLAP_BYTES)
    kind = secretIn(await partAt(end - OVERLAP_BYTES), name)
  }
  return { kind, isNeeded }
}

/** Fails if the model would not load without a file that holds one. Only that file's own path in `include` sends it. */
export async function withholdSecrets(tree: Tree, lone: string | undefined, { include }: Patterns): Promise<void> {
  const { files, manifest, notes, leftOut } = tree
  const isNamed = namesExactly(include)

  function stays(path: string, kind: string | undefined, isNeeded: boolean): boolean {
    if (kind === undefined) return false
    if (isNamed(path)) {
      manifest.included = [...(manifest.included ?? []), path]
      return !notes.push(`warning: ${quote(path)} seems to hold ${kind}, and goes by --include.`)
    }
    if (isNeeded) {
      throw refusal(
        `${quote(path)} seems to hold ${kind}, and the model needs that file; take it out of the file, or pass --include ${quote(path)} to let every member read it.`,
      )
    }
    const reason = `it seems to hold ${kind}; only --include with its exact path sends it`
    leftOut.push({ path, reason })
    notes.push(`Left out ${quote(path)}: ${reason}.`)
    return true
  }

  for (const [path, bytes] of files) {
    if (stays(path, secretIn(bytes, posix.basename(path)), isNeededToLoad(path))) files.delete(path)
  }
  for (const tensor of tree.tensors.filter(({ name }) => isByteFile(name))) {
    const path = lone ?? fileOf(tensor.name)
    const { kind, isNeeded } = await judgeByteFile(tensor, path)
    if (stays(path, kind, isNeeded || tree.tensors.length === 1))
      tree.tensors = tree.tensors.filter((other) => other !== tensor)
  }
  // Some trainers put all their arguments into the header of the weights.
  for (const metadata of [tree.metadata, ...Object.values(manifest.files).map((facts) => facts.metadata ?? {})]) {
    for (const [key, value] of Object.entries(metadata)) {
      const kind = secretIn(Buffer.from(`${key}: ${value}`), '')
      if (kind === undefined) continue
      delete metadata[key]
      notes.push(`Left out the metadata ${quote(key)}: it seems to hold ${kind}.`)
    }
  }
}
