// A mesh that is upgraded one machine at a time.
import { expect, test } from 'vitest'
import { cli, eventually, expectHeld, joinDaemon, LOOPBACK, memberOf, startDaemon } from './support/daemon.js'
import { runNode, scratch } from './support/process.js'
import { current, released } from './support/sides.js'
import { nudged, sampleModel } from './support/weights.js'

const tolerated = ['unsupported_version', 'future_format']

async function upgrade(daemon) {
  await daemon.stop()
  return startDaemon(current, { dir: daemon.dir, flags: [], tolerated })
}

const untilOlder = (daemon, member) =>
  eventually(async () => expect(await memberOf(daemon, member)).toMatchObject({ otherRelease: 'older' }))

test('an upgraded owner names the members to upgrade, which serve what they have and lose nothing', async () => {
  const old = await startDaemon(released, { tolerated })
  const followers = await Promise.all(
    [
      [...LOOPBACK, '--name', 'listens'],
      ['--no-listen', '--name', 'dials'],
    ].map((flags) => joinDaemon(released, old, 'reader', { flags, tolerated })),
  )
  const [first, second] = [sampleModel(), nudged(sampleModel(), 0)]
  const version = await old.publish(first, { wait: true })

  const owner = await upgrade(old)
  for (const follower of followers) await untilOlder(owner, follower)
  const status = (await runNode([current.main, 'status', '--dir', owner.dir])).join('\n')
  expect(status).toMatch(/dials.* runs an older release.\n.*Upgrade weightsync on it/)
  const failure = await owner.publish(second, { wait: true }).catch((error) => error)
  expect(failure.code).toBe('unsupported_version')
  for (const { peer } of followers) expect(failure.message).toContain(`(${peer}): It runs an older release. Upgrade`)

  await expectHeld(followers, version, first)
  for (const follower of followers) {
    const { ready, problems } = await follower.status()
    expect([ready, problems[0].message]).toEqual([true, expect.stringContaining('Upgrade weightsync')])
  }
  const joining = cli(released, 'run', '--dir', scratch(), '--join', await owner.invite('reader'))
  await expect(joining).rejects.toThrow('is from a later release')

  await expectHeld(await Promise.all(followers.map(upgrade)), (await owner.history())[0], second)
  expect((await owner.publish(first, { waitFor: 2 })).acks).toHaveLength(2)
})

test('an upgraded follower names its owner, and a new node is told why it cannot join', async () => {
  const owner = await startDaemon(released, { tolerated })
  const old = await joinDaemon(released, owner, 'reader')
  const version = await owner.publish(sampleModel(), { wait: true })
  const follower = await upgrade(old)
  await untilOlder(follower, owner)
  await expectHeld([owner, follower], version, sampleModel())
  const joining = cli(current, 'run', '--dir', scratch(), ...LOOPBACK, '--join', await owner.invite('reader'))
  await expect(joining).rejects.toThrow(`${owner.peer} runs an older release`)
})
