import { mkdirSync, writeFileSync } from 'node:fs'
import { dirname, join } from 'node:path'
import { expect, test } from 'vitest'
import { cgroupMemoryLimit } from '../../src/node/runtime/cgroup.js'
import { scratchDir } from '../support/nodes.js'

test.each([
  [
    'a parent, in version 2',
    '0::/slurm/job/step',
    { 'slurm/job/step/memory.max': 'max', 'slurm/job/memory.max': 4096, 'slurm/memory.max': 8192 },
    4096,
  ],
  [
    'a parent, in version 1',
    '5:cpu:/a\n4:memory:/a/b',
    { 'memory/a/memory.limit_in_bytes': 512, 'memory/a/b/memory.limit_in_bytes': 2 ** 60 },
    512,
  ],
  ["a container's root", '0::/', { 'memory.max': 1024 }, 1024],
  ['nothing', '0::/a', { 'a/memory.max': 'max' }, Infinity],
])('the memory limit is found on %s', (_, own, limits, expected) => {
  const root = scratchDir()
  const files = [
    ['proc/self/cgroup', own],
    ...Object.entries(limits).map(([path, limit]) => [`sys/fs/cgroup/${path}`, limit]),
  ]
  for (const [path, text] of files) {
    mkdirSync(dirname(join(root, path)), { recursive: true })
    writeFileSync(join(root, path), `${text}\n`)
  }
  expect(cgroupMemoryLimit(root)).toBe(expected)
})
