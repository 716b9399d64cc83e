// The release's TypeScript examples, in a project that has our package. Its PyTorch example needs torch, and is left out.
import { spawnSync } from 'node:child_process'
import { cpSync, readdirSync, writeFileSync } from 'node:fs'
import { join } from 'node:path'
import { beforeAll, expect, test } from 'vitest'
import { startDaemon } from './support/daemon.js'
import { runNode, scratch, spawnNode } from './support/process.js'
import { current, project, released } from './support/sides.js'

const built = (name) => join(project, 'dist/examples', `${name}.js`)
const matching = (pattern) => (line) => pattern.test(line)

beforeAll(() => {
  const names = readdirSync(join(released.root, 'examples')).filter((name) => name.endsWith('.ts'))
  for (const name of names) cpSync(join(released.root, 'examples', name), join(project, 'examples', name))
  const config = {
    extends: join(released.root, 'tsconfig.json'),
    compilerOptions: { rootDir: '.', outDir: 'dist' },
    include: ['examples'],
  }
  writeFileSync(join(project, 'tsconfig.json'), JSON.stringify(config))
  const tsc = join(released.root, 'node_modules/typescript/bin/tsc')
  const { status, stdout, stderr } = spawnSync(process.execPath, [tsc, '-p', project], { encoding: 'utf8' })
  expect(status, `They must compile against our types:\n${stdout}${stderr}`).toBe(0)
})

test('quick-start sends one copy and then small deltas', async () => {
  const lines = await runNode([built('quick-start')])
  const steps = lines.map((line) => /^version (\d): sent (\d+) of (\d+) bytes, identical: true$/.exec(line))
  expect(steps.map(([, seq, sent, size]) => [Number(seq), sent / size < 0.02])).toEqual(
    [1, 2, 3, 4, 5].map((seq) => [seq, seq > 1]),
  )
})

test('agent answers from the versions of agent-trainer', async () => {
  const trainer = spawnNode([built('agent-trainer'), '50'])
  const ticket = (await trainer.line(matching(/^WEIGHTSYNC_JOIN=/))).replace('WEIGHTSYNC_JOIN=', '')
  const agent = spawnNode([built('agent')], { WEIGHTSYNC_JOIN: ticket })
  const url = await agent.line(matching(/^http:/))
  await agent.line(matching(/^now serving/))

  const { y, version } = await (await fetch(`${url}?x=2`)).json()
  const [, weight, bias] = /y = (\S+) x \+ (\S+)$/.exec(await trainer.line(matching(RegExp(`^version ${version}:`))))
  expect(y).toBe(2 * Number(weight) + Number(bias))
  expect(await Promise.all([trainer.stop(), agent.stop()])).toMatchObject([{ code: 0 }, { code: 0 }])
})

test("libp2p-service answers from the new weights on the application's protocol", async () => {
  expect(await runNode([built('libp2p-service')])).toEqual(['version 1 sums to 6', 'version 2 sums to 33'])
})

test('worker-threads read shared memory from the first version to the last', async () => {
  const report = { mixed: 0, shared: true, first: 1, last: 20 }
  expect(await runNode([built('worker-threads')])).toMatchObject([report, report])
})

test('plain-push makes a version on our daemon', async () => {
  const daemon = await startDaemon(current)
  const key = join(scratch(), 'pusher.key')
  const [peer] = await runNode([built('plain-push'), key])
  await daemon.cli('allow', peer, '--role', 'writer')
  const [, ack] = await runNode([built('plain-push'), key, daemon.addresses[0]])
  expect(ack).toMatchObject({ status: 'applied', from: peer, version: { model: 'demo', seq: 1 } })
})
