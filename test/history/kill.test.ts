import { execFile } from 'node:child_process'
import { fileURLToPath } from 'node:url'
import { promisify } from 'node:util'
import { expect, test } from 'vitest'

test('kill -9 while publishing and following loses no acked version and tears none', async () => {
  const bench = fileURLToPath(new URL('../../dist/bench/crash.js', import.meta.url))
  const { stdout } = await promisify(execFile)(process.execPath, [bench, '--kills', '4'])
  expect(JSON.parse(stdout)).toMatchObject({ publishing: 2, following: 2 })
})
