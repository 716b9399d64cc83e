import { expect, test } from 'vitest'
import { LARGE_PIECE_BYTES } from '../../src/framing/entries.js'
import { decodeLayout, encodeLayout } from '../../src/history/content/layout-piece.js'
import { Files } from '../../src/history/folder/files.js'
import { memoryVolume } from '../../src/history/folder/volume.js'
import { sizeOf } from '../../src/history/records/model-records.js'
import { Store } from '../../src/history/store/store.js'
import { createHostedNode } from '../../src/node/create-node.js'
import { BLOCK_BYTES, Layout } from '../../src/weights/tensors/layout.js'
import { seeded } from '../support/nodes.js'

const TIB = 2 ** 40
const huge = (bytes) =>
  new Layout(Array.from({ length: bytes / 2 ** 36 }, (_, at) => ({ name: `t${at}`, dtype: 'U8', shape: [2 ** 36] })))

test('a model of 4 TiB has its blocks numbered, and a larger one is refused before any of it is read', async () => {
  const { blocks } = huge(4 * TIB)
  expect(blocks.at(blocks.length - 1)).toMatchObject({ index: 2 ** 24 - 1, offset: 2 ** 36 - BLOCK_BYTES })
  const node = await createHostedNode({ listen: [] })
  const publishing = node.model('m').publishFrom({ layout: huge(5 * TIB), read: () => expect.unreachable() })
  await expect(publishing.finally(() => node.stop())).rejects.toMatchObject({
    code: 'too_large',
    message: expect.stringMatching(/can have 4 TiB/),
  })
})

test('a record names lists past 128 GiB, and up to there the pieces themselves', async () => {
  const store = await Store.open(new Files(memoryVolume()))
  const reservation = store.reservation('A test')
  const pieces = Array.from({ length: 40_000 }, (_, at) => ({
    hash: at.toString(16).padStart(64, '0'),
    size: LARGE_PIECE_BYTES,
  }))
  expect(await reservation.listed(pieces, 2 ** 37)).toBe(pieces)
  const lists = await reservation.listed(pieces, sizeOf(pieces))
  expect(lists.map((list) => list.lists / LARGE_PIECE_BYTES)).toEqual([16_384, 16_384, 7232])
  expect(store.pieces.claims(pieces[39_999].hash)).toBe(1)
  await reservation.release()
  expect(store.pieces.claims(pieces[39_999].hash)).toBe(0)
})

test('a layout of more than 300,000 tensors is a short table, and comes back as it was', () => {
  const random = seeded(1)
  const specs = Array.from({ length: 300_001 }, (_, at) => ({
    name: `model.layers.${at >> 8}.${random() < 0.01 ? '😀😁'.slice(2 * (at % 2)) : 'mlp'}.experts.${at & 255}.weight`,
    dtype: random() < 0.5 ? 'BF16' : 'F32',
    shape: [Math.floor(3 * random()), 4],
  }))
  const layout = new Layout([...specs, { ...specs[0], name: '', tiedTo: specs[0].name }])
  const bytes = encodeLayout(layout)
  expect(bytes.length).toBeLessThan(20 * specs.length)
  expect(JSON.stringify(decodeLayout(bytes, layout.bytes).tensors) === JSON.stringify(layout.tensors)).toBe(true)
})

test.each([
  [{ kindOf: [1] }, 'bad_record'],
  [{ shared: [1] }, 'bad_record'],
  [{ rest: [] }, 'bad_record'],
  [{ shared: [] }, 'bad_record'],
  [{ shared: [2 ** 30] }, 'too_large'],
])('a table with %o is refused', (fault, code) => {
  const table = { kinds: [{ dtype: 'U8', shape: [1] }], kindOf: [0], shared: [0], rest: ['a'] }
  expect(decodeLayout(Buffer.from(JSON.stringify(table)), 1).tensors).toHaveLength(1)
  expect(() => decodeLayout(Buffer.from(JSON.stringify({ ...table, ...fault })), 1)).toThrow(
    expect.objectContaining({ code }),
  )
})
