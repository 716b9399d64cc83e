import { readFileSync } from 'node:fs'
import { expect, test } from 'vitest'

const { packages } = JSON.parse(readFileSync(new URL('../package-lock.json', import.meta.url), 'utf8'))
const isPinned = (name) => /^\d/.test(packages[''].dependencies[name] ?? '')

// libp2p's packages raise their ranges together, so a newer release of one would bring a second copy of another.
test('a package that depends on a pinned package is pinned too', () => {
  const dependents = Object.entries(packages)
    .filter(([path, { dev, dependencies = {} }]) => path && !dev && Object.keys(dependencies).some(isPinned))
    .map(([path]) => path.split('node_modules/').at(-1))
  expect(dependents).toContain('libp2p')
  expect(dependents.filter((name) => !isPinned(name))).toEqual([])
})
