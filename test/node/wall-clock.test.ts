import { expect, onTestFinished, test, vi } from 'vitest'
import { KILL, nodeOn, SimulatedDisk } from '../history/simulated-disk.js'
import { joinNode, nudge, randomModel, startNode } from '../support/nodes.js'

const HOUR = 3_600_000

function shiftDate(ms) {
  const now = Date.now.bind(Date)
  const spy = vi.spyOn(Date, 'now').mockImplementation(() => now() + ms)
  onTestFinished(() => spy.mockRestore())
  return () => spy.mockRestore()
}

test('a writer that restarts with its clock an hour back is still followed', async () => {
  const owner = await startNode()
  const disk = new SimulatedDisk()
  const setBack = shiftDate(HOUR)
  const writer = await nodeOn(disk, { join: await owner.invite({ role: 'writer' }) })
  await writer.model('m').publish(randomModel(), { waitFor: 1 })
  const image = disk.image(KILL)
  await writer.stop()
  setBack()
  const again = await nodeOn(new SimulatedDisk(image))
  onTestFinished(() => again.stop())
  const { id } = await again.model('m').publish(randomModel(1000, 2))
  expect(await owner.model('m').waitFor(2)).toMatchObject({ id })
})

test("a round's deadline passes though the clock is set back", async () => {
  const owner = await startNode()
  const learner = await joinNode(owner, 'learner')
  await owner.model('m').publish(randomModel(), { wait: true })
  await owner.model('m').setPolicy({ quorum: 2, deadline: 2000 })
  await learner.model('m').contribute(nudge(randomModel(), 1), { base: 1 })
  shiftDate(-HOUR)
  expect(await owner.model('m').waitFor(2)).toMatchObject({ kind: 'merge' })
})
