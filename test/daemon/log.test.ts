import { PassThrough } from 'node:stream'
import { expect, test } from 'vitest'
import { createLog } from '../../src/daemon/log/log.js'
import { ProblemLog } from '../../src/daemon/log/problem-log.js'

test.each([true, false])('text from a peer stays on one harmless line (json: %s)', (json) => {
  const stream = new PassThrough()
  const log = createLog(stream, { level: 'info', json })
  log('debug', 'ack', 'below the level')
  log('warn', 'problem', 'a\nb\x1b[2J\x9b', { step: 2n ** 63n })
  const text = String(stream.read())
  expect(text).toMatch(/^\P{Cc}*\n$/u)
  if (json) expect(JSON.parse(text)).toMatchObject({ message: 'a\nb\x1b[2J\x9b', step: '9223372036854775808' })
  else expect(text).toMatch(/^\d\d:\d\d:\d\d warn {2}a/)
})

test('a log that nobody reads stays bounded, and later says what it dropped', async () => {
  const stream = new PassThrough()
  const log = createLog(stream, { level: 'info', json: true })
  for (let line = 0; line < 500; line++) log('info', 'big', 'x'.repeat(10_000))
  expect(stream.writableLength).toBeLessThan(1.1 * 2 ** 20)
  let text = ''
  stream.on('data', (chunk) => (text += chunk))
  await new Promise((resolve) => stream.once('drain', resolve))
  log('info', 'after', '')
  await new Promise((resolve) => stream.end().once('end', resolve))
  const lines = text.trim().split('\n').map(JSON.parse)
  expect(lines.at(-2)).toMatchObject({ event: 'dropped', dropped: 500 - (lines.length - 2) })
})

test('a flood of one problem is counted, and hides no other', () => {
  const lines = []
  const problems = new ProblemLog((_level, event, _message, fields) => lines.push({ event, ...fields }))
  for (let count = 0; count < 100; count++) problems.add({ code: 'bad_magic', message: 'No.' })
  problems.add({ code: 'disk_full', message: 'Full.' })
  problems.flush()
  expect(lines).toHaveLength(12)
  expect(lines.slice(10)).toMatchObject([{ code: 'disk_full' }, { event: 'suppressed', code: 'bad_magic', count: 90 }])
})
