// Runs each example as it is built, in a process of its own, which must end by itself or on SIGTERM.
import { spawn } from 'node:child_process'
import { once } from 'node:events'
import { readFileSync } from 'node:fs'
import { join } from 'node:path'
import { createInterface } from 'node:readline'
import { fileURLToPath } from 'node:url'
import { expect, onTestFinished, test } from 'vitest'
import { f32, scratchDir, startNode } from './support/nodes.js'

const built = (name) => fileURLToPath(new URL(`../dist/examples/${name}.js`, import.meta.url))

function start(name, args = [], env = {}) {
  const child = spawn(process.execPath, [built(name), ...args], {
    env: { ...process.env, ...env },
    stdio: ['ignore', 'pipe', 'inherit'],
  })
  onTestFinished(() => void child.kill('SIGKILL'))
  const lines = []
  const output = createInterface({ input: child.stdout }).on('line', (line) => lines.push(line))
  const ended = once(child, 'close').then(([code]) => ({ code, lines }))
  const tooSoon = async () => Promise.reject(new Error(`${name} ended with ${JSON.stringify(await ended)}`))
  return {
    ended,
    stop: () => child.kill('SIGTERM') && ended,
    /** The match of the first line, past or future, that fits. */
    async line(pattern) {
      while (!lines.some((line) => pattern.test(line))) await Promise.race([once(output, 'line'), tooSoon()])
      return pattern.exec(lines.find((line) => pattern.test(line)))
    },
  }
}

test('plain-push is refused until it is allowed, and then makes a version', async () => {
  expect(readFileSync(built('plain-push'), 'utf8')).not.toMatch(/from '(weightsync|\.)/)
  const node = await startNode()
  const args = [join(scratchDir(), 'pusher.key'), node.addresses[0]]
  const shown = await start('plain-push', args.slice(0, 1)).ended
  expect(shown).toEqual({ code: 0, lines: [expect.stringMatching(/^12D3Koo\w+$/)] })
  const [peer] = shown.lines

  const refused = await start('plain-push', args).ended
  expect([refused.code, JSON.parse(refused.lines[1])]).toMatchObject([1, { applied: false, code: 'not_a_member' }])

  await node.allow(peer, 'writer')
  const pushed = await start('plain-push', args).ended
  expect([pushed.code, JSON.parse(pushed.lines[1])]).toMatchObject([0, { status: 'applied', from: peer }])
  const { tensors, version } = await node.model('demo').draft()
  expect(version).toMatchObject({ seq: 1, step: 42, pushedBy: peer })
  expect([...tensors]).toEqual([['0', f32([1, 2, 3, 4, 5, 6], [2, 3])]])
})

test('quick-start sends one copy and then small deltas', async () => {
  const { code, lines } = await start('quick-start').ended
  const steps = lines.map((line) => /^version (\d): sent (\d+) of (\d+) bytes, identical: true$/.exec(line))
  expect(steps.map(([, seq, sent, size]) => [Number(seq), sent / size < 0.02])).toEqual(
    [1, 2, 3, 4, 5].map((seq) => [seq, seq > 1]),
  )
  expect(code).toBe(0)
})

test('agent answers from whole versions while agent-trainer publishes', async () => {
  const trainer = start('agent-trainer', ['50'])
  const [, ticket] = await trainer.line(/^WEIGHTSYNC_JOIN=(.+)/)
  const agent = start('agent', [], { WEIGHTSYNC_JOIN: ticket })
  const [url] = await agent.line(/^http:.*/)
  await agent.line(/^now serving/)

  const seen = new Set()
  while (seen.size < 10) {
    const { y, version } = await (await fetch(`${url}?x=2`)).json()
    const [, weight, bias] = await trainer.line(new RegExp(`^version ${version}: y = (\\S+) x \\+ (\\S+)$`))
    expect(y).toBe(2 * Number(weight) + Number(bias))
    seen.add(version)
  }
  expect((await fetch(`${url}?x=two`)).status).toBe(400)
  expect((await trainer.stop()).code).toBe(0)
  expect((await fetch(`${url}?x=2`)).status).toBe(200)
  expect((await agent.stop()).code).toBe(0)
})

test('agent says 503 before the first version', async () => {
  const node = await startNode()
  const [url] = await start('agent', [], { WEIGHTSYNC_JOIN: await node.invite() }).line(/^http:.*/)
  expect((await fetch(`${url}?x=2`)).status).toBe(503)
})

test("libp2p-service answers from the new weights on the application's protocol", async () => {
  expect(await start('libp2p-service').ended).toEqual({
    code: 0,
    lines: ['version 1 sums to 6', 'version 2 sums to 33'],
  })
})

test('worker-threads read shared memory from the first version to the last', async () => {
  const { code, lines } = await start('worker-threads').ended
  const report = { mixed: 0, shared: true, first: 1, last: 20 }
  expect([code, ...lines.map((line) => JSON.parse(line))]).toMatchObject([0, report, report])
})
