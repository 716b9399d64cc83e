// Behaviour that takes minutes of a node's time, or faults at exact moments.

import { afterEach, expect, test, vi } from 'vitest'
import { Aftermath } from '../../scripts/simulate/aftermath.js'
import { Replica } from '../../src/node/replica/replica.js'
import { PieceServer } from '../../src/node/transfer/piece-server.js'
import { inWorld } from './story.js'

afterEach(() => vi.restoreAllMocks())

test('a sole source that is busy for ever is named within a deadline, and tried again', () =>
  inWorld({}, async ({ join, publish, sleep, statusOf }) => {
    const [owner, reader] = [await join('writer'), await join('reader')]
    const busy = vi.spyOn(PieceServer.prototype, 'answerPiece').mockResolvedValue({ answer: 'busy' })
    await publish(owner)
    await sleep(90)
    expect(statusOf(reader).problem).toMatchObject({ code: 'unavailable' })
    expect(reader.node.status().peers[0].lastError).toMatchObject({ code: 'busy' })
    busy.mockRestore()
    await sleep(30)
    expect(statusOf(reader)).toMatchObject({ seq: 1, problem: null })
  }))

test("the audit takes no turn of the head's, unless it finds a tensor that was written to", () =>
  inWorld({}, async ({ world, join, publish, sleep }) => {
    const owner = await join('writer')
    await publish(owner)
    const turns = vi.spyOn(Replica.prototype, 'inTurn')
    await sleep(200)
    expect(turns).not.toHaveBeenCalled()
    const before = await owner.node.model('m').read(({ tensors }) => tensors.get('bias').data[0]++)
    vi.spyOn(world.journal, 'check').mockImplementation(() => {})
    await sleep(61)
    expect(owner.node.status().problems).toMatchObject([{ code: 'checksum_mismatch' }])
    expect(await owner.node.model('m').read(({ tensors }) => tensors.get('bias').data[0])).toBe(before)
  }))

test('a broken invariant stops its model, which then signs nothing', () =>
  inWorld({}, async ({ world, join, publish, statusOf }) => {
    const owner = await join('writer')
    await publish(owner)
    await publish(owner)
    const model = owner.node.model('m')
    const { tensors } = await model.draft()
    vi.spyOn(world.journal, 'check').mockImplementation(() => {})
    const { get } = Object.getOwnPropertyDescriptor(Replica.prototype, 'current')
    const stale = vi.spyOn(Replica.prototype, 'current', 'get').mockImplementation(function () {
      const live = get.call(this)
      return { ...live, version: { ...live.version, seq: 1 } }
    })
    await expect(model.publish(tensors)).rejects.toMatchObject({ code: 'broken_invariant' })
    stale.mockRestore()
    await expect(model.publish(tensors)).rejects.toMatchObject({ code: 'broken_invariant' })
    expect(statusOf(owner)).toMatchObject({ seq: 2, ready: false, problem: { code: 'broken_invariant' } })
    expect(await owner.node.model('other').publish(tensors)).toMatchObject({ seq: 1 })
  }))

test('the last checks wait for a push that is yet to be repeated', () =>
  inWorld({}, async ({ world, users, join, sleep }) => {
    await join('writer')
    await join('writer')
    for (let push = 0; push < 16; push++) users.begin('push')
    await sleep(0.2)
    world.journal.note('the faults stop')
    await new Aftermath(world, users).check()
    const after = world.journal.lines.join('\n').split('the faults stop')[1]
    expect(after.split(' publishes ').map((part) => part.includes(' pushes '))).toEqual([true, false])
  }))
