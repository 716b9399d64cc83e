// Run it in a project that has just installed weightsync. We reach into the internals of the dependencies that
// package.json pins exactly, so the project must hold one copy of each, at that version.
import { execFileSync } from 'node:child_process'
import { readFileSync } from 'node:fs'

/** @type {{ dependencies: Record<string, string> }} */
const { dependencies } = JSON.parse(readFileSync(new URL('../package.json', import.meta.url), 'utf8'))
const pins = Object.entries(dependencies).filter(([, range]) => /^\d+\.\d+\.\d+(-[\w.-]+)?$/.test(range))

/** @type {{ name: string, version: string, location: string }[]} */
const installed = JSON.parse(execFileSync('npm', ['query', '*'], { encoding: 'utf8', maxBuffer: Infinity }))

for (const [name, pinned] of pins) {
  const copies = installed.filter((copy) => copy.name === name)
  if (copies.length === 1 && copies[0].version === pinned) continue
  const found = copies.map(({ version, location }) => `${version} in ${location}`).join(', ') || 'none'
  console.error(`Expected one copy of ${name}, at ${pinned}, and found ${found}.`)
  process.exitCode = 1
}
if (!process.exitCode) console.log(`Each of the ${pins.length} pinned dependencies has one copy, at its version.`)
