import { BitReader, need } from './bits.js'

export function readPlane(reader: BitReader, length: number): Uint8Array {
  const mode = reader.bits(8)
  need(mode <= 2)
  if (mode === 0) return reader.bytes(length)
  if (mode === 1) return new Uint8Array(length).fill(reader.bits(8))

  const pairs = reader.bits(8)
  need(pairs <= 128)
  const lengths = Array.from({ length: pairs * 2 }, () => reader.bits(4))
  need(lengths.every((bits) => bits <= 11))
  need(lengths.reduce((sum, bits) => sum + (bits && 2 ** -bits), 0) === 1)
  // A code is keyed with a one bit in front, which keeps codes of different lengths apart.
  const symbols = new Map<number, number>()
  for (let bits = 1, code = 0; bits <= 11; bits++, code *= 2) {
    for (const [symbol, own] of lengths.entries()) if (own === bits) symbols.set((1 << bits) | code++, symbol)
  }

  const plane = new Uint8Array(length)
  const quarter = length >> 2
  for (const [index, size] of Array.from({ length: 4 }, () => reader.bits(32)).entries()) {
    const stream = new BitReader(reader.bytes(size))
    for (let at = index * quarter; at < (index === 3 ? length : (index + 1) * quarter); at++) {
      let key = 1
      while (!symbols.has(key)) key = key * 2 + stream.bit()
      plane[at] = symbols.get(key) as number
    }
    stream.end()
  }
  return plane
}

export function readPiece(bytes: Uint8Array, size: number): Uint8Array {
  const reader = new BitReader(bytes)
  need(reader.bits(8) === 1)
  const piece = new Uint8Array(size)
  for (let offset = 0; offset < size; offset += 262_144) {
    const segment = piece.subarray(offset, offset + 262_144)
    const length = reader.bits(32)
    need(length <= 262_148)
    const coded = new BitReader(reader.bytes(length))
    for (let phase = 0; phase < 4; phase++) {
      readPlane(coded, (segment.length + 3 - phase) >> 2).forEach((byte, i) => {
        segment[i * 4 + phase] = byte
      })
    }
    coded.end()
  }
  reader.end()
  return piece
}
