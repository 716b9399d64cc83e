import { expect, test } from 'vitest'
import { KILL } from '../../scripts/simulate/machine/disk.js'
import { inWorld } from './story.js'

const STABLE = { channel: 'stable' }

async function promote(world, member) {
  const model = member.node.model('m')
  world.truth.promoted.set(model.version.id, member.peer)
  await model.promote('stable', { wait: true })
}

test('a joiner finds the one member that retains the version of its channel', () =>
  inWorld({ bytes: 200_000, density: 1 }, async ({ world, join, publish, sleep, statusOf }) => {
    const owner = await join('writer')
    const canaries = [await join('reader'), await join('reader'), await join('reader'), await join('reader')]
    const joiner = await join('reader', STABLE)
    await sleep(5)
    for (const member of [...canaries, joiner]) await member.stop()
    for (let step = 0; step < 6; step++) await publish(owner)
    const stable = await join('reader', STABLE)
    await sleep(5)
    await promote(world, owner)
    for (let step = 0; step < 8; step++) await publish(owner)
    for (const member of canaries) await member.start()
    await sleep(30)
    await owner.stop()
    await joiner.start()
    await sleep(60)
    expect([statusOf(stable), statusOf(joiner)]).toMatchObject(Array(2).fill({ seq: 6, problem: null }))
  }))

test.each([false, true])('a node that returns to a cleared channel does not go back (held meanwhile: %s)', (isHeld) =>
  inWorld({}, async ({ world, join, publish, sleep, statusOf }) => {
    const [owner, node] = [await join('writer'), await join('reader', { ...STABLE })]
    const restart = async (channel) => {
      await node.stop()
      node.plan.options.channel = channel
      await node.start()
      await sleep(5)
    }
    await publish(owner)
    await promote(world, owner)
    if (isHeld) await node.node.model('m').hold()
    await restart(undefined)
    await node.node.model('m').resume()
    for (let step = 0; step < 2; step++) await publish(owner, { waitFor: 1 })
    await owner.node.model('m').clearChannel('stable')
    await sleep(1)
    await restart('stable')
    expect(statusOf(node)).toMatchObject({ seq: 0, ready: false, problem: { code: 'not_found' } })
  }),
)

test('a deleted model leaves no file of its own, and can be published again', () =>
  inWorld({}, async ({ world, join, publish, sleep }) => {
    const [owner] = [await join('writer'), await join('reader')]
    world.truth.mayBeDeleted.add('m')
    for (const seq of [1, 2]) {
      expect(await publish(owner, { wait: true })).toMatchObject({ seq })
      await owner.node.model('m').delete()
      await sleep(5)
      for (const { machine } of world.members)
        expect([...machine.disk.image(KILL).keys()].filter((path) => path.includes('/'))).toEqual([])
    }
  }))

test('deleted models and their channels do not use up the rules that a mesh can have', () =>
  inWorld({}, async ({ world, join }) => {
    const { node } = await join('writer', {}, { hasFolder: false })
    const { truth } = world
    const weights = new Map([['w', { dtype: 'F32', shape: [1], data: new Float32Array(1) }]])
    const metadata = { tag: truth.willPublish(weights) }
    for (let run = 0; run < 1030; run++) {
      const model = node.model(`run-${run}`)
      await model.publish(weights, { metadata })
      await model.promote('stable')
      await model.delete()
    }
    const again = (run) => node.model(`run-${run}`).publish(weights, { metadata })
    expect([await again(5), await again(6)]).toMatchObject([{ seq: 1 }, { seq: 2 }])
  }))
