// Records that name lists of pieces, as those of a model over 128 GiB do.
import { expect, test, vi } from 'vitest'
import { KILL } from '../../scripts/simulate/machine/disk.js'
import { Files } from '../../src/history/folder/files.js'
import { verifyFiles } from '../../src/history/verify/verify-folder.js'
import { sourceOfTensors } from '../../src/weights/tensors/tensors.js'
import { SimulatedDisk } from '../history/simulated-disk.js'
import { inWorld } from './story.js'

const MODEL = { bytes: 2_400_000, density: 0.01 }
const LISTS = { lists: true }
const piecesOn = ({ machine }) => [...machine.disk.image(KILL)].filter(([path]) => path.startsWith('pieces/'))
const isList = ([, data]) => data.length === 36

test.each([
  ['a list', isList],
  ['a listed piece', ([, data]) => data.length > 500_000],
])('listed pieces outlive a restart and reclaiming, and %s that is lost is fetched again', (_, isLost) =>
  inWorld(MODEL, async ({ join, publish, sleep, statusOf }) => {
    const [owner, reader] = [await join('writer', {}, LISTS), await join('reader', {}, LISTS)]
    for (let step = 0; step < 2; step++) await publish(owner, { waitFor: 1 })
    const before = piecesOn(reader)
    expect(before.filter(isList)).toHaveLength(4)
    await owner.stop()
    await owner.start()
    await owner.node.gc({ target: 0 })
    await reader.stop()
    reader.hasHadErrors = true
    reader.machine.replaceDisk(
      new Map([...reader.machine.disk.image(KILL)].filter(([path]) => path !== before.find(isLost)[0])),
    )
    await reader.start()
    await sleep(20)
    expect(statusOf(reader)).toMatchObject({ seq: 2, ready: true })
    expect(piecesOn(reader).map(([path]) => path)).toEqual(before.map(([path]) => path))
    const image = reader.machine.disk.image(KILL)
    const found = await verifyFiles(async () => new Files(new SimulatedDisk(image), true), 'm')
    expect(found).toMatchObject({ ok: true, counts: { rebuilt: 2 } })
  }),
)

test('a joiner with a seed gets past a copy whose lists have been reclaimed', () =>
  inWorld({ bytes: 200_000, density: 1 }, async ({ join, publish, sleep, statusOf }) => {
    const owner = await join('writer', {}, LISTS)
    for (let step = 0; step < 8; step++) await publish(owner)
    await sleep(10)
    await owner.node.gc({ target: 0 })
    const { tensors } = await owner.node.model('m').draft()
    const seed = { use: (_layout, _signal, work) => work(sourceOfTensors(tensors)), failed: vi.fn(), gave: vi.fn() }
    const joiner = await join('reader', {}, { ...LISTS, seeds: new Map([['m', seed]]) })
    await sleep(10)
    expect(statusOf(joiner)).toMatchObject({ seq: 8, ready: true })
    expect([seed.failed.mock.calls, seed.gave.mock.calls.length]).toEqual([[], 1])
  }))
