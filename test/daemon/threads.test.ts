import { readdirSync } from 'node:fs'
import { join } from 'node:path'
import { expect, test } from 'vitest'
import { cli, joinDaemon, LOOPBACK, loadModel, saveModel, scratch, startDaemon } from '../support/daemon.js'
import { nudge, randomModel } from '../support/nodes.js'

test('one thread and three make the same pieces, and follow each other', async () => {
  const model = randomModel(3_000_000)
  const files = []
  for (const share of [0, 0.005, 2, 2, 0.2])
    files.push(await saveModel(join(scratch(), 'm.safetensors'), nudge(model, files.length, share)))
  const [one, three] = await Promise.all(
    [
      ['1', '3'],
      ['3', '1'],
    ].map(async ([own, other]) => {
      const owner = await startDaemon({ flags: [...LOOPBACK, '--threads', own] })
      const follower = await joinDaemon(owner, { flags: ['--threads', other] })
      const versions = []
      for (const file of files) {
        const { checksum, bytes, changedElements, movement } = await owner.json('publish', 'm', file, '--wait-for', '1')
        versions.push({ checksum, bytes, changedElements, movement })
      }
      const copy = join(scratch(), 'copy.safetensors')
      await follower.json('export', 'm', copy)
      const [ours, theirs] = [model, await loadModel(copy)].map((each) => Buffer.from(each.get('weight').data.buffer))
      expect(ours.equals(theirs)).toBe(true)
      // A writer that stops finishes its snapshot.
      await owner.stop()
      return { versions, pieces: readdirSync(join(owner.dir, 'pieces')).sort() }
    }),
  )
  expect(three).toEqual(one)
})

test.each(['0', '1.5', '257'])('--threads %s is refused', async (count) => {
  const { code, stderr } = await cli('run', '--dir', scratch(), '--no-listen', '--threads', count)
  expect(code).toBe(2)
  expect(stderr).toMatch(/--threads.*whole number/)
})
