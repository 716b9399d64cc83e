import { join } from 'node:path'
import { expect, test } from 'vitest'
import { LOOPBACK, saveModel, scratch, smallModel, startDaemon } from '../support/daemon.js'

test("an upload's companion files count against the memory budget", async () => {
  const daemon = await startDaemon({ flags: [...LOOPBACK, '--max-memory', '16MiB'] })
  const withFile = (mebibytes) =>
    saveModel(join(scratch(), 'm'), smallModel(), {
      files: new Map([['tokenizer.json', Buffer.from('{}'.padEnd(mebibytes * 2 ** 20))]]),
    })
  const refused = await daemon.run('publish', 'm', await withFile(30))
  expect(refused.stderr).toMatch(/companion files needs .* raise --max-memory.*over_budget/s)
  const fitting = await withFile(5)
  await Promise.all([1, 2, 3, 4].map(() => daemon.json('publish', 'm', fitting)))
  expect((await daemon.json('status')).memory.used).toBe(4104)
})
