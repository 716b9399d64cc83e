// What a node says of members that are away or behind, over minutes of its time.
import { expect, test, vi } from 'vitest'
import { PieceServer } from '../../src/node/transfer/piece-server.js'
import { inWorld, isolate } from './story.js'

const secondsBetween = (from, to) => (Date.parse(to) - Date.parse(from)) / 1000

test('a member that falls silent is gone since its last word, until it is back', () =>
  inWorld({}, async ({ world, join, publish, sleep }) => {
    const [owner, reader] = [await join('writer'), await join('reader')]
    await publish(owner)
    await sleep(1)
    const { time } = owner.node.model('m').version
    world.network.cut(owner.machine.port, reader.machine.port)
    world.network.cut(reader.machine.port, owner.machine.port)
    await sleep(120)
    const { absence } = owner.node.status().peers[0]
    expect(absence).toMatchObject({ cause: 'silent', models: { m: { seq: 1 } } })
    expect(Math.abs(secondsBetween(time, absence.since))).toBeLessThan(3)
    world.network.mend()
    await sleep(60)
    expect(owner.node.status().peers[0]).toMatchObject({ online: true, absence: null })
  }))

test('a member is behind since the first version that it missed', () =>
  inWorld({ bytes: 2 ** 20, density: 1 }, async ({ join, publish, sleep }) => {
    const [owner] = [await join('writer'), await join('reader')]
    await publish(owner)
    await sleep(100)
    const busy = vi.spyOn(PieceServer.prototype, 'answerPiece').mockResolvedValue({ answer: 'busy' })
    await publish(owner)
    const { time } = owner.node.model('m').version
    await sleep(100)
    await publish(owner)
    await sleep(5)
    const { behind } = owner.node.status().peers[0]
    busy.mockRestore()
    expect(behind).toMatchObject([{ model: 'm', seq: 1, target: 3, lag: 2, isStored: false }])
    expect(Math.abs(secondsBetween(time, behind[0].since))).toBeLessThan(2)
  }))

test('a survey names each member that does not answer, long before it counts as gone', () =>
  inWorld({}, async ({ world, join, sleep }) => {
    const hub = await join('writer')
    const [asker, far] = [await join('reader', {}, { listens: false }), await join('reader', {}, { listens: false })]
    await sleep(2)
    const silent = async ({ node }) => {
      await sleep(0.1)
      const { peers } = await node.survey()
      expect(peers.map(({ online }) => online)).toEqual([true, true])
      return peers.flatMap(({ peer, silentSince }) => (silentSince ? peer : []))
    }
    expect(await silent(asker)).toEqual([])
    isolate(world, far, [hub])
    expect([await silent(asker), await silent(hub)]).toEqual([[far.peer], [far.peer]])
    world.network.mend()
    await sleep(8)
    expect([await silent(asker), await silent(hub)]).toEqual([[], []])
  }))

test('a fetch shows before its first byte has come', () =>
  inWorld({ bytes: 100_000, density: 1 }, async ({ join, publish, sleep, statusOf }) => {
    const [owner, reader] = [await join('writer'), await join('reader')]
    await publish(owner, { wait: true })
    const stalled = vi.spyOn(PieceServer.prototype, 'answerPiece').mockReturnValue(new Promise(() => {}))
    await publish(owner)
    await sleep(2)
    stalled.mockRestore()
    expect(statusOf(reader).transfer).toMatchObject({ seq: 2, done: 0 })
  }))
