import { expect, test } from 'vitest'
import { decodePieceList, encodePieceList } from '../../src/history/records/piece-list.js'
import { sha256 } from '../../src/history/records/record.js'
import { seeded } from '../support/nodes.js'

test('a list of pieces comes back as it was, and one of another length or size is refused', () => {
  const random = seeded(1)
  for (let count = 0; count < 50; count++) {
    const pieces = Array.from({ length: count }, () => ({
      hash: sha256(String(random())),
      size: Math.floor(random() * 2 ** 20),
    }))
    const list = encodePieceList(pieces)
    const bytes = pieces.reduce((sum, { size }) => sum + size, list.length)
    expect(decodePieceList(list, bytes - list.length)).toEqual(pieces)
    expect(() => decodePieceList(list, bytes - list.length + 1)).toThrow(/disagrees/)
    const extra = 1 + Math.floor(random() * 35)
    expect(() => decodePieceList(Buffer.concat([list, Buffer.alloc(extra)]), bytes - list.length)).toThrow(/disagrees/)
  }
})
