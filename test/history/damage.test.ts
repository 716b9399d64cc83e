import { readFileSync, rmSync, writeFileSync } from 'node:fs'
import { join } from 'node:path'
import { describe, expect, test } from 'vitest'
import { modelFolder } from '../../src/history/folder/paths.js'
import { verifyFolder } from '../../src/history/verify/verify-folder.js'
import { joinNode, scratchDir, seeded, startNode } from '../support/nodes.js'
import {
  copyOfFixture,
  dense,
  digest,
  digestAt,
  eventually,
  FIXTURE,
  filesIn,
  fixture,
  flipBit,
  flipped,
  liveDigest,
  piecePath,
  publishAll,
  snapshotted,
  sparse,
} from './samples.js'

const random = seeded(5)
const flips = [...filesIn(join(FIXTURE, 'folder'))].flatMap(([path, bytes]) => {
  // Where a log's lines end, damage could pass for what a crash leaves.
  const edges = path.includes('/log/') ? [bytes.indexOf('\n'), bytes.length - 1] : []
  return [Math.floor(random() * bytes.length), ...edges].map((at) => ({ path, at, bit: Math.floor(random() * 8) }))
})

test.each(flips)(
  'a flipped bit at $at of $path is repaired or reported, and never served',
  async ({ path, at, bit }) => {
    const dir = copyOfFixture()
    const sound = readFileSync(join(dir, path))
    writeFileSync(join(dir, path), flipped(sound, at, bit))
    const { ok, problems, repairable } = await verifyFolder(dir, 'policy')
    if (ok) expect(repairable).toEqual([path])
    else expect(problems.map(({ message }) => message).join()).toMatch(/version \d+ \([0-9a-f]{12}\) of "policy"/)

    const node = await startNode({ dir, listen: [] })
    if (path === 'format') expect(String(readFileSync(join(dir, path)))).toMatch(/^(\w{64} \{"format":2\}\n)\1$/)
    else if (ok && path !== 'members') expect(readFileSync(join(dir, path))).toEqual(sound)
    for (const { id, sha256 } of fixture.versions) {
      const outcome = await digestAt(node.model('policy'), id).catch(({ code }) => code)
      expect(ok ? [sha256] : [sha256, 'damaged', 'gone', 'not_found']).toContain(outcome)
    }
  },
)

const isSound = (dir) => eventually(async () => (await verifyFolder(dir, 'm')).problems).toEqual([])
const firstLog = (dir) => join(dir, modelFolder('m'), 'log/00000000')

describe('with a peer that has the versions', () => {
  /** A follower's folder with a snapshot at version 3, and a head at 4. */
  async function stoppedFollower() {
    const owner = await startNode()
    const options = { dir: scratchDir(), listen: [] }
    const follower = await joinNode(owner, 'reader', options)
    for (const seq of [1, 2, 3, 4]) await follower.model('m').waitFor(await owner.model('m').publish(dense(seq)))
    await snapshotted(options.dir, 3)
    await follower.stop()
    return options
  }

  test.each([
    ['a damaged delta of the head', 4, 'payload', flipBit],
    ['a missing layout', 4, 'layout', rmSync],
    ['a damaged snapshot', 3, 'snapshot', flipBit],
    ['a missing delta of an old version', 2, 'payload', rmSync],
  ])('%s is reported and fetched again', async (_, seq, what, harm) => {
    const options = await stoppedFollower()
    harm(await piecePath(options.dir, seq, what))
    const follower = await startNode(options)
    expect(follower.status().problems).toContainEqual(
      expect.objectContaining({
        code: 'damaged',
        message: expect.stringMatching(/version \d \([0-9a-f]{12}\) of "m"/),
      }),
    )
    await follower.model('m').waitFor(4)
    expect(await liveDigest(follower.model('m'))).toBe(digest(dense(4)))
    await isSound(options.dir)
  })

  test('a checkout that meets a damaged piece fetches it and succeeds', async () => {
    const options = await stoppedFollower()
    const follower = await startNode(options)
    await eventually(() => follower.status().ready && follower.status().peers[0].models.m?.seq).toBe(4)
    flipBit(await piecePath(options.dir, 2))
    expect(await digestAt(follower.model('m'), 2)).toBe(digest(dense(2)))
    expect(follower.status().problems).toMatchObject([
      { code: 'damaged', message: expect.stringContaining('version 2') },
    ])
    await isSound(options.dir)
  })

  test.each([2, 3])('the damaged record of version %i is fetched again', async (seq) => {
    const options = await stoppedFollower()
    const log = readFileSync(firstLog(options.dir))
    writeFileSync(firstLog(options.dir), flipped(log, log.indexOf(`"seq":${seq},`)))
    const follower = await startNode(options)
    await follower.model('m').waitFor(4)
    await isSound(options.dir)
    expect(await digestAt(follower.model('m'), seq)).toBe(digest(dense(seq)))
  })
})

describe('alone', () => {
  async function stoppedOwner(count, make) {
    const dir = scratchDir()
    const owner = await startNode({ dir, listen: [] })
    await publishAll(owner.model('m'), count, make)
    if (make === dense) await snapshotted(dir, 3)
    await owner.stop()
    return dir
  }

  test('a head that cannot be rebuilt is not served, and a new version gets the model going again', async () => {
    const dir = await stoppedOwner(3, sparse)
    flipBit(await piecePath(dir, 2))
    const node = await startNode({ dir, listen: [] })
    await expect(liveDigest(node.model('m'))).rejects.toMatchObject({ code: 'damaged', retryable: true })
    expect(node.status().models.m).toMatchObject({ ready: false, problem: { code: 'damaged' } })
    await node.model('m').rollback(1)
    expect([node.model('m').version?.seq, await liveDigest(node.model('m'))]).toEqual([4, digest(sparse(1))])
  })

  test('a damaged snapshot is bypassed through the deltas before it', async () => {
    const dir = await stoppedOwner(4, dense)
    flipBit(await piecePath(dir, 3, 'snapshot'))
    expect(await liveDigest((await startNode({ dir, listen: [] })).model('m'))).toBe(digest(dense(4)))
  })

  test("the head's damaged record is written again from the file `head`, before the head moves on", async () => {
    const dir = await stoppedOwner(3, sparse)
    const log = readFileSync(firstLog(dir))
    writeFileSync(firstLog(dir), flipped(log, log.length - 1))
    const node = await startNode({ dir, listen: [] })
    await publishAll(node.model('m'), 1)
    expect(await verifyFolder(dir, 'm')).toMatchObject({ problems: [], counts: { rebuilt: 4 } })
  })

  test('a lost layout is written again from the live weights', async () => {
    const dir = await stoppedOwner(3, sparse)
    const node = await startNode({ dir })
    // Pieces that were read lately are kept in memory, until others push them out.
    await publishAll(node.model('other'), 70, (seq) => new Map([...sparse(seq)].slice(0, 1)))
    rmSync(await piecePath(dir, 3, 'layout'))
    await (await joinNode(node, 'reader', { models: ['m'] })).model('m').waitFor(3)
    await isSound(dir)
  })

  test('a piece that rots under a running node never reaches a joiner, which gets a new snapshot instead', async () => {
    const dir = await stoppedOwner(3, sparse)
    const owner = await startNode({ dir })
    await publishAll(owner.model('other'), 70)
    flipBit(await piecePath(dir, 2))
    const joiner = await joinNode(owner, 'reader', { models: ['m'] })
    await joiner.model('m').waitFor(3)
    expect(await liveDigest(joiner.model('m'))).toBe(digest(sparse(3)))
    expect(owner.status().problems.map(({ code }) => code)).toContain('damaged')
    expect(joiner.status().problems.map(({ code }) => code)).not.toContain('bad_hash')
    await owner.stop()
    expect(await liveDigest((await startNode({ dir, listen: [] })).model('m'))).toBe(digest(sparse(3)))
  })
})
