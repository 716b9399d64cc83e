import { randomBytes } from 'node:crypto'
import { totalmem } from 'node:os'
import { systemClock } from '../../clock.js'
import { cgroupMemoryLimit } from './cgroup.js'
import type { Env } from './env.js'

export const systemEnv: Env = {
  ...systemClock,
  soon: (action) => process.nextTick(action),
  random: () => Math.random(),
  randomBytes,
  memoryLimit: () => Math.min(totalmem(), process.constrainedMemory() || Infinity, cgroupMemoryLimit()),
}
