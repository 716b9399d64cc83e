import '../../src/node/libp2p/node20.js'
import { expect } from 'vitest'
import { plainMember } from '../../scripts/simulate/plan.js'
import { Users } from '../../scripts/simulate/work.js'
import { World } from '../../scripts/simulate/world.js'

/** Runs a story of one model, `m`, in a simulated world, with all the checks that a seed has. */
export async function inWorld(model, story) {
  const world = new World(1)
  const users = new Users(world, { models: [{ name: 'm', bytes: 4096, density: 0.1, metadataBytes: 0, ...model }] })
  await world.run(() =>
    story({
      world,
      users,
      join: (role, options = {}, rest = {}) => world.join(plainMember(role, { options, ...rest })),
      publish: (member, options = {}) => users.publish(member, users.trainers[0], options),
      sleep: (seconds) => world.timeline.sleep(1000 * seconds),
      statusOf: (member) => member.node.status().models.m,
    }),
  )
  expect(world.journal.failure, world.journal.lines.slice(-30).join('\n')).toBeUndefined()
}

export function isolate(world, member, others) {
  for (const { machine } of others) {
    world.network.cut(machine.port, member.machine.port)
    world.network.cut(member.machine.port, machine.port)
  }
}
