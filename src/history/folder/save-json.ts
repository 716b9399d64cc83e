import { rename, writeFile } from 'node:fs/promises'
import { join } from 'node:path'

/** Replaces a small file in the data folder that is no part of the store. */
export async function saveJson(dir: string, name: string, value: unknown): Promise<void> {
  const temporary = join(dir, `tmp-${name}`)
  await writeFile(temporary, `${JSON.stringify(value, null, 2)}\n`, { mode: 0o600, flush: true })
  await rename(temporary, join(dir, name))
}
