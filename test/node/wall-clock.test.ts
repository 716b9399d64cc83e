import { expect, onTestFinished, test, vi } from 'vitest'
import { LOOPBACK, saveModel, scratch, smallModel, startDaemon } from '../support/daemon.js'
import { joinNode, nextEvent, nudge, randomModel, startNode } from '../support/nodes.js'

const HOUR = 3_600_000

test('a writer that is killed just after a publish, and restarts with its clock an hour back, is still followed', async () => {
  const owner = await startNode()
  const ahead = { NODE_OPTIONS: `--import=data:text/javascript,Date.now=((now)=>()=>now()+${HOUR})(Date.now)` }
  const writer = await startDaemon({
    flags: [...LOOPBACK, '--join', await owner.invite({ role: 'writer' })],
    env: ahead,
  })
  const files = await Promise.all([1, 2].map((step) => saveModel(`${scratch()}/m.safetensors`, smallModel(step))))
  const killed = nextEvent(owner, 'version').then(() => writer.stop('SIGKILL'))
  await Promise.all([writer.run('publish', 'm', files[0]), killed])
  const again = await startDaemon({ dir: writer.dir, flags: [] })
  const { id } = await again.json('publish', 'm', files[1])
  expect(await owner.model('m').waitFor(2)).toMatchObject({ id })
})

test("a round's deadline passes though the clock is set back", async () => {
  const owner = await startNode()
  const learner = await joinNode(owner, 'learner')
  await owner.model('m').publish(randomModel(), { wait: true })
  await owner.model('m').setPolicy({ quorum: 2, deadline: 2000 })
  await learner.model('m').contribute(nudge(randomModel(), 1), { base: 1 })
  const { now } = Date
  const setBack = vi.spyOn(Date, 'now').mockImplementation(() => now() - HOUR)
  onTestFinished(() => setBack.mockRestore())
  expect(await owner.model('m').waitFor(2)).toMatchObject({ kind: 'merge' })
})
