// Finds the distributed checkpoint that is a folder's main weights.
import { readdir } from 'node:fs/promises'
import { join } from 'node:path'
import { WEIGHTS_FILE } from '../companions.js'
import { distributedFiles, isDistributedPart } from '../distributed/file-names.js'
import { about, listNames, refusal } from '../refusals.js'
import { isFsdpModel, reasonAgainstFolder } from './file-kinds.js'
import type { Finding, WeightsFile } from './find-weights.js'

const namesIn = (folder: string): Promise<string[]> => readdir(folder).catch(() => [])

/** `prefix` is a subfolder with its last slash, or empty for the top. */
export async function distributedIn({ root, isExcluded }: Finding, prefix: string): Promise<WeightsFile | undefined> {
  const names = await namesIn(join(root, prefix))
  if (!names.some((name) => isDistributedPart(name) && !isExcluded(prefix + name))) return undefined
  const { metadata, data } = await about(join(root, prefix), async () => distributedFiles(names))
  const excluded = data.filter((name) => isExcluded(prefix + name))
  if (excluded.length > 0) {
    throw refusal(`its weights need ${listNames(excluded)}; exclude all the shards, or none.`, 'bad_argument')
  }
  const parts = [...data, ...metadata].map((name) => prefix + name)
  return { source: parts[0], path: WEIGHTS_FILE, parts, distributed: true }
}

/** In a subfolder such as `pytorch_model_fsdp_0` or `model`, but not in one of a run's numbered checkpoints. */
export async function distributedBelow(finding: Finding): Promise<WeightsFile | undefined> {
  const holders: string[] = []
  for (const entry of await readdir(finding.root, { withFileTypes: true })) {
    const { name } = entry
    const mayHold = isFsdpModel(name) || !(reasonAgainstFolder(name) || /\d$/.test(name))
    if (!entry.isDirectory() || !mayHold || finding.isExcluded(`${name}/`)) continue
    if ((await namesIn(join(finding.root, name))).some(isDistributedPart)) holders.push(`${name}/`)
  }
  if (holders.length > 1) {
    throw refusal(
      `it holds several distributed checkpoints (${listNames(holders.sort())}); give one of them, or --exclude the others.`,
    )
  }
  return holders.length === 0 ? undefined : distributedIn(finding, holders[0])
}
