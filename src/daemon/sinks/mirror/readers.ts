import { readdir, readFile, readlink } from 'node:fs/promises'

/** The paths that one process has open, mapped, or as its working directory. Empty for another user's. */
async function pathsOf(pid: string): Promise<string[]> {
  const open = await readdir(`/proc/${pid}/fd`).catch(() => [])
  if (open.length === 0) return []
  const links = ['cwd', ...open.map((fd) => `fd/${fd}`)].map((link) => readlink(`/proc/${pid}/${link}`))
  return Promise.all([readFile(`/proc/${pid}/maps`, 'utf8'), ...links].map((text) => text.catch(() => '')))
}

/**
 * Those of the folders that some process is reading, as far as /proc shows. They are given by the ends of their paths,
 * since a container has the mirror somewhere else.
 */
export async function beingRead(ends: readonly string[]): Promise<Set<string>> {
  const found = new Set<string>()
  if (process.platform !== 'linux' || ends.length === 0) return found
  for (const pid of await readdir('/proc').catch(() => [])) {
    if (!/^\d+$/.test(pid) || Number(pid) === process.pid) continue
    for (const path of await pathsOf(pid)) for (const end of ends) if (`${path}/`.includes(`/${end}/`)) found.add(end)
  }
  return found
}
