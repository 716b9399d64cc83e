// One seed, from its plan to its verdict.

import { Aftermath } from './aftermath.js'
import { Archiving } from './archiving.js'
import { Cluster } from './cluster.js'
import { Faults } from './faults.js'
import type { Failure } from './journal.js'
import { Random } from './machine/random.js'
import { drawPlan } from './plan.js'
import { Users } from './work.js'
import { World } from './world.js'

export interface Outcome {
  seed: number
  ok: boolean
  /** A hash of all that happened. */
  trace: string
  simulatedSeconds: number
  failure?: Failure
  events: string[]
}

export async function simulate(seed: number): Promise<Outcome> {
  const world = new World(seed)
  const { random, timeline, journal } = world
  const { members, ...plan } = drawPlan(random)
  const users = new Users(world, { ...plan, members })
  const faults = new Faults(world, () => plan.work.includes('role') && users.begin('role'))
  const scheduler = new Random(2 ** 40 + seed)
  const cluster = scheduler.chance(0.25) ? new Cluster(world, users, scheduler) : undefined
  const keeper = new Random(2 ** 41 + seed)
  const archiving = keeper.chance(0.15) ? new Archiving(world, keeper) : undefined
  journal.note(JSON.stringify(plan))

  await world.run(async () => {
    if (cluster) await cluster.form(members)
    else await world.join(members[0]).then(() => Promise.all(members.slice(1).map((member) => world.join(member))))
    for (const member of world.members) if (random.chance(0.7)) faults.backUp(member)
    for (let step = 0; step < plan.steps; step++) {
      const fault = random.chance(0.3) && random.pick(plan.faults)
      if (fault) faults.begin(fault)
      else users.begin((random.chance(0.6) && random.pick(plan.work)) || 'publish')
      if (cluster && scheduler.chance(0.15)) cluster.begin()
      if (archiving && keeper.chance(0.15)) archiving.begin()
      await timeline.sleep(plan.stepMs * -Math.log(1 - random.next()))
      for (const member of world.members) {
        member.checkBudgets()
        // As a service manager does, after a start that failed.
        if (!member.hasJoined) void member.start()
      }
    }
    faults.end()
    archiving?.end()
    await new Aftermath(world, users, archiving).check(cluster !== undefined)
  })
  const { failure, lines: events } = journal
  return {
    seed,
    ok: !failure,
    trace: journal.trace(),
    simulatedSeconds: Math.round(timeline.now / 1000),
    failure,
    events,
  }
}
