// Opens a data folder, and is killed just before its Nth step on the disk: node killed-opening.mjs DIR N
import { randomBytes } from 'node:crypto'
import fs from 'node:fs/promises'
import { syncBuiltinESMExports } from 'node:module'
import { systemClock } from '../../dist/src/clock.js'
import { openDataFolder } from '../../dist/src/history/folder/data-folder.js'

let left = Number(process.argv[3])
const file = await fs.open(process.argv[1])
const steps = [
  [fs, ['open', 'rename', 'rm', 'writeFile']],
  [Object.getPrototypeOf(file), ['write', 'sync']],
]
await file.close()
for (const [holder, names] of steps) {
  for (const name of names) {
    const step = holder[name]
    holder[name] = function (...args) {
      if (--left === 0) process.kill(process.pid, 'SIGKILL')
      return step.apply(this, args)
    }
  }
}
syncBuiltinESMExports()
await openDataFolder(process.argv[2], { ...systemClock, randomBytes })
process.exit()
