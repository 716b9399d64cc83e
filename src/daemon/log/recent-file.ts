// Keeps the recent problems, and the names of members, across a restart.
import { readFile } from 'node:fs/promises'
import { join } from 'node:path'
import { z } from 'zod'
import { ERROR_CODES } from '../../errors.js'
import { saveJson } from '../../history/folder/save-json.js'
import type { HostedNode } from '../../node/daemon-api.js'
import type { Observer } from '../observer.js'

const FILE = 'recent.json'
const SAVE_WITHIN_MS = 500

const text = z.string()
const RECENT = z.object({
  problems: z.array(
    z.object({
      code: z.enum(ERROR_CODES),
      message: text,
      time: z.iso.datetime(),
      model: text.optional(),
      peer: text.optional(),
    }),
  ),
  names: z.array(z.tuple([text, text])),
})

/** The file is only shown, so one that cannot be read or written stops nothing. Gives what saves it a last time. */
export async function keepRecent(node: HostedNode, { names }: Observer, dir: string): Promise<() => Promise<void>> {
  const reading = readFile(join(dir, FILE), 'utf8').then((json) => RECENT.parse(JSON.parse(json)))
  const stored = await reading.catch(() => ({ problems: [], names: [] }))
  node.recall(stored.problems)
  for (const [peer, name] of stored.names) if (!names.get(peer)) names.set(peer, name)

  let [saved, saving] = [JSON.stringify(stored), Promise.resolve()]
  let timer: NodeJS.Timeout | undefined
  function save(): Promise<void> {
    clearTimeout(timer)
    timer = undefined
    const recent = { problems: node.recall([]), names: [...names].filter(([, name]) => name).sort() }
    const json = JSON.stringify(recent)
    if (json !== saved) saving = saving.then(() => saveJson(dir, FILE, recent)).catch(() => {})
    saved = json
    return saving
  }
  const soon = (): void => {
    timer ??= setTimeout(save, SAVE_WITHIN_MS)
  }
  const events = ['problem', 'version', 'member'] as const
  for (const type of events) node.addEventListener(type, soon)
  return () => {
    for (const type of events) node.removeEventListener(type, soon)
    return save()
  }
}
