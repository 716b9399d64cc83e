import type { Clock } from '../../clock.js'
import type { Problem } from '../api.js'
import type { Env } from './env.js'
import { Problems } from './problems.js'
import { Tasks } from './tasks.js'
import { Changes, sharedController } from './waiting.js'

/** What every part of a node runs on. */
export interface Runtime {
  env: Env
  clock: Clock
  stopped: AbortSignal
  problems: Problems
  tasks: Tasks
  changes: Changes
}

export function startRuntime(env: Env, onProblem: (problem: Problem) => void): Runtime {
  const stopping = sharedController()
  const problems = new Problems(env, stopping.signal, onProblem)
  const tasks = new Tasks(env, stopping, problems)
  return { env, clock: env, stopped: stopping.signal, problems, tasks, changes: new Changes() }
}
