// One key runs once.
import { cpSync, existsSync, readdirSync, rmSync, utimesSync, writeFileSync } from 'node:fs'
import { join } from 'node:path'
import { expect, onTestFinished, test } from 'vitest'
import { startDaemon } from '../support/daemon.js'
import { joinNode, scratchDir, startNode } from '../support/nodes.js'

const SOON = { timeout: 60_000 }
const codesOf = (node) => node.status().problems.map(({ code }) => code)

/** A folder as another host leaves it while it runs there: that host's socket cannot be reached from here. */
async function folderOfOtherHost() {
  const dir = scratchDir()
  await (await startNode({ dir })).stop()
  const file = join(dir, 'host-0123456789ab-000000000000-gpu-7')
  writeFileSync(file, '')
  return { dir, file }
}

test('a folder that another host is using is refused', async () => {
  const { dir, file } = await folderOfOtherHost()
  let stamp = 0
  const beat = setInterval(() => utimesSync(file, ++stamp, stamp), 100)
  onTestFinished(() => clearInterval(beat))
  await expect(startNode({ dir })).rejects.toMatchObject({
    code: 'folder_in_use',
    message: expect.stringContaining('"gpu-7"'),
  })
  expect(existsSync(file)).toBe(true)
})

test('a folder whose host has died is taken over', async () => {
  const { dir, file } = await folderOfOtherHost()
  await startNode({ dir })
  expect(existsSync(file)).toBe(false)
})

test("a daemon whose folder is taken over ends, and leaves the other's socket", async () => {
  const daemon = await startDaemon()
  const socket = join(daemon.dir, 'control.sock')
  writeFileSync(`${socket}.theirs`, '')
  rmSync(socket)
  cpSync(`${socket}.theirs`, socket)
  for (const name of readdirSync(daemon.dir).filter((file) => file.startsWith('host-'))) rmSync(join(daemon.dir, name))
  const { code, lines } = await daemon.ended
  expect(code).not.toBe(0)
  expect(lines).toContainEqual(expect.objectContaining({ event: 'failed', code: 'folder_in_use' }))
  expect(existsSync(socket)).toBe(true)
})

test('a cloned folder is reported by the twins and by other members, and a mere restart is not', async () => {
  const owner = await startNode()
  const [dir, clone] = [scratchDir(), scratchDir()]
  await (await joinNode(owner, 'writer', { dir })).stop()
  cpSync(dir, clone, { recursive: true })
  const original = await startNode({ dir })
  await expect.poll(() => owner.status().peers[0].connected, SOON).toBe(true)
  expect([...codesOf(owner), ...codesOf(original)]).toEqual([])
  const twin = await startNode({ dir: clone })
  await expect.poll(() => codesOf(owner), SOON).toContain('key_in_use')
  await expect.poll(() => [...codesOf(original), ...codesOf(twin)], SOON).toContain('key_in_use')
})
