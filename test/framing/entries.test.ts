import fc from 'fast-check'
import { expect, test } from 'vitest'
import { decodeEntries, PiecePacker } from '../../src/framing/entries.js'

const pack = (entries, packer) => [...entries.map((entry) => packer.add(entry)), packer.finish()].filter(Boolean)

test('entries come back from pieces of any size', () => {
  fc.assert(
    fc.property(fc.array(fc.uint8Array({ maxLength: 40 })), fc.integer({ min: 1, max: 99 }), (runs, size) => {
      const entries = runs.map((bytes, i) => ({ block: i * 3, codec: 255, bytes }))
      expect(pack(entries, new PiecePacker(size)).flatMap((piece) => [...decodeEntries(piece)])).toEqual(entries)
    }),
    { seed: 1 },
  )
})

test('four full blocks make a piece, and cut or repeated entries are refused', () => {
  const entries = [0, 1, 2, 3, 4].map((block) => ({ block, codec: 1, bytes: new Uint8Array(2 ** 18) }))
  const [full, rest] = pack(entries, new PiecePacker())
  expect([full.length, rest.length]).toEqual([2 ** 20 + 32, 2 ** 18 + 8])
  expect(() => [...decodeEntries(rest.subarray(0, -1))]).toThrow(/left/)
  expect(() => [...decodeEntries(Buffer.concat([rest, rest]))]).toThrow(/ascend/)
})
