// A version that follows a head whose weights its writer could not fetch takes nothing from an older one.
import { expect, onTestFinished, test, vi } from 'vitest'
import { KILL } from '../../scripts/simulate/machine/disk.js'
import { SECOND_FILE } from '../../scripts/simulate/truth.js'
import { WeightSyncError } from '../../src/errors.js'
import { Serving } from '../../src/node/replica/serving.js'
import { PieceServer } from '../../src/node/transfer/piece-server.js'
import { encodeCheckpoint } from '../../src/spfc.js'
import { inWorld } from './story.js'

const tensor = (value) => ({
  dtype: 'F32',
  shape: [8192],
  data: new Float32Array(8192).map((_, at) => Math.sin(value * 1e4 + at)),
})
const weightsOf = (value, names) => new Map(names.map((name) => [name, tensor(value)]))
const config = (text) => new Map([['config.json', Buffer.from(text)]])

/** `spare` has version 1, and of version 2 the record. Pieces of up to `servedBytes` can still be fetched. */
const behindHead = (first, second, servedBytes, story) =>
  inWorld({}, async ({ world, join, sleep, statusOf }) => {
    const [owner, spare] = [await join('writer'), await join('writer')]
    let value = 0
    const publish = (member, names, options = {}) => {
      const weights = weightsOf(++value, names)
      const metadata = { tag: world.truth.willPublish(weights) }
      return member.node.model('m').publish(weights, { ...options, metadata })
    }
    await publish(owner, first, { files: config('{"v":1}'), wait: true })
    const { answerPiece } = PieceServer.prototype
    const spy = vi.spyOn(PieceServer.prototype, 'answerPiece').mockImplementation(function (request, from) {
      const [, piece] = [...owner.machine.disk.image(KILL)].find(([path]) => path.includes(request.hash.slice(-32)))
      return piece.length > servedBytes ? Promise.resolve({ answer: 'gone' }) : answerPiece.call(this, request, from)
    })
    onTestFinished(() => spy.mockRestore())
    await publish(owner, second, { files: config('{"v":2}'), newLayout: true })
    await sleep(10)
    spare.hasHadErrors = true
    expect([statusOf(spare).seq, statusOf(spare).lag]).toEqual([1, 1])
    await story({ world, owner, spare, publish: (...given) => publish(spare, ...given) })
  })

const BOTH = ['w', SECOND_FILE]

test.each([
  ['adds', ['w']],
  ['changes', BOTH],
])('a publish or a push that would keep a file of weights which that head %s is refused', (_, first) =>
  behindHead(first, BOTH, 1000, async ({ owner, spare, publish }) => {
    const message = expect.stringContaining('needs the weights of version 2')
    await expect(publish(['w'])).rejects.toMatchObject({ code: 'unavailable', message })
    const payload = encodeCheckpoint({ model: 'm', tensors: weightsOf(9, ['w']) })
    expect(await owner.node.push(spare.node.addresses[0], payload)).toMatchObject({ code: 'unavailable' })
    expect(await publish(BOTH)).toMatchObject({ seq: 3 })
  }),
)

test('weights must fit that head, and get its companion files', () =>
  behindHead(['old'], ['new'], 1000, async ({ spare, publish }) => {
    await expect(publish(['old'])).rejects.toMatchObject({ code: 'layout_mismatch' })
    expect(await publish(['new'])).toMatchObject({ seq: 3 })
    const open = await spare.node.model('m').open()
    expect(String(Buffer.from((await open.files()).get('config.json')))).toBe('{"v":2}')
    open.release()
  }))

test('with not even its layout at hand, other tensors need `newLayout`', () =>
  behindHead(['old'], ['new'], 0, async ({ publish }) => {
    const files = config('{"v":3}')
    const keeps = expect.stringContaining('would keep "config.json"')
    await expect(publish(['new'])).rejects.toMatchObject({ code: 'unavailable', message: keeps })
    const message = expect.stringContaining('--new-layout')
    await expect(publish(['old'], { files })).rejects.toMatchObject({ code: 'unavailable', message })
    expect(await publish(['old'], { files, newLayout: true })).toMatchObject({ seq: 3 })
  }))

test('a head that there is no memory to load is not called damaged, by a merge or by a publish', () =>
  inWorld({}, async ({ join, publish, sleep, users }) => {
    const owner = await join('writer')
    const model = owner.node.model('m')
    await publish(owner)
    await model.setPolicy({ quorum: 2, deadline: 2000, maxStaleness: 1 })
    await users.contribute(owner, model, users.trainers[0])
    const short = new WeightSyncError('over_budget', 'There is no memory for it.')
    const spy = vi.spyOn(Serving.prototype, 'moveTo').mockRejectedValue(short)
    onTestFinished(() => spy.mockRestore())
    await publish(owner)
    await sleep(3)
    const bias = { dtype: 'F32', shape: [16], data: new Float32Array(16) }
    await expect(model.publish({ bias }, { partial: true })).rejects.toBe(short)
    expect(new Set(owner.node.status().problems.map(({ code }) => code))).toEqual(new Set(['over_budget']))
  }))
