// An input is:  the piece's size u24 | the compressed piece
import { Random } from '../../../scripts/testnet/random.js'
import { compressPiece, decompressPiece } from '../../../src/weights/codecs/link-codec.js'
import { trainingStep } from '../../weights/codec-samples.js'
import { readPiece } from '../../weights/reference/planes.js'
import { agree, assertSameBytes } from '../agree.js'
import { mutateBytes } from '../mutate-bytes.js'
import type { Target } from '../target.js'

const SEGMENT_BYTES = 256 * 1024
const MAX_PIECE_BYTES = 4 * 1024 * 1024

const sizeOf = (input: Buffer): number => Buffer.concat([input], 3).readUIntBE(0, 3)

function inputOf(piece: Uint8Array): Buffer {
  return Buffer.concat([Buffer.of(piece.length >> 16, piece.length >> 8, piece.length), compressPiece(piece)])
}

export const target: Target = {
  covers: /\/link-codec\.js|reference\/(planes|bits)\.js/,
  seeds() {
    const random = new Random(1)
    // A long tail of rare values pushes codes to their greatest length.
    const skewed = (size: number, spread: number) =>
      new Uint8Array(size).map(() => -Math.log2(1 - random.between(0, 1)) * spread)
    return [
      ...[256, 301, 1002, 2003, 9000].flatMap((size) => [0, 0.3, 1].map((spread) => skewed(size, spread))),
      trainingStep('BF16', 1000, 0)[0],
      trainingStep('F32', 1000, 0)[0],
      skewed(SEGMENT_BYTES + 1, 0.3),
      Buffer.concat([new Uint8Array(2 * SEGMENT_BYTES), skewed(1000, 1)]),
    ].map(inputOf)
  },
  mutate(input, random, other) {
    if (random.chance(0.3))
      return inputOf(mutateBytes(decompressPiece(input.subarray(3), sizeOf(input)), random, other))
    // Two lengths that trade places leave a Huffman code complete.
    const [mutant, a, b] = [Buffer.from(input), 8 + random.below(Math.min(input.length - 8, 40)), random.below(8)]
    if (random.chance(0.3)) mutant[a] = (input[a] << 4) | (input[a] >> 4)
    else mutant[8 + random.below(input.length - 8)] ^= 1 << b
    return mutant
  },
  repair(input) {
    if (sizeOf(input) <= SEGMENT_BYTES) input.writeUInt32LE(input.length - 8, 4)
  },
  expansion: (input) => Math.min(sizeOf(input), MAX_PIECE_BYTES),
  run(input) {
    const [size, bytes] = [sizeOf(input), input.subarray(3)]
    const decode = () => decompressPiece(bytes, size)
    const piece = size > MAX_PIECE_BYTES ? decode() : agree(decode, () => readPiece(bytes, size))
    const again = compressPiece(piece)
    if (again) assertSameBytes(decompressPiece(again, size), piece, 'A round trip differs')
  },
}
