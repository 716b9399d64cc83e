// An input is:  dtype u8 | codec u8 | kind of base u8 | size u16 | the coded block
import { Random } from '../../../scripts/testnet/random.js'
import { decodeBlock, encodeBlock } from '../../../src/weights/codecs/block-codec.js'
import { DTYPES, type DType, unitBytes } from '../../../src/weights/tensors/dtypes.js'
import { BLOCK_BYTES } from '../../../src/weights/tensors/layout.js'
import { noise, trainingStep } from '../../weights/codec-samples.js'
import { DENSE, readBlock, SPARSE, STEPS, writeDense, writeSparse, XOR } from '../../weights/reference/blocks.js'
import { agree, assertSameBytes } from '../agree.js'
import { span } from '../mutate-bytes.js'
import type { Target } from '../target.js'

const HEADER_BYTES = 5
/** The reference is slow, so only these few sizes stand for blocks that are full, or nearly so. */
const NEARLY_FULL = 0xa5a0
const NAMES = Object.keys(DTYPES) as DType[]
const BASES = [
  noise(BLOCK_BYTES, 1),
  trainingStep('BF16', BLOCK_BYTES / 2, 0)[0],
  trainingStep('F32', BLOCK_BYTES / 4, 0)[0],
  new Uint8Array(BLOCK_BYTES),
  new Uint8Array(BLOCK_BYTES).fill(255),
]

function parse(input: Buffer) {
  const header = Buffer.concat([input], HEADER_BYTES)
  const [dtype, size] = [NAMES[header[0] % NAMES.length], header.readUInt16BE(3)]
  const unit = unitBytes(dtype)
  const length = (size & ~3) === NEARLY_FULL ? BLOCK_BYTES - (size & 3) * unit : (size % 1100) * unit
  const base = BASES[header[2] % BASES.length].subarray(0, length)
  return { header, dtype, unit, base, codec: header[1] % 8, bytes: input.subarray(HEADER_BYTES) }
}

/** A valid change to the input's base, by the product's encoder or, with any parameters, by the reference's. */
function encodeAnew(input: Buffer, random: Random): Buffer {
  const { header, dtype, unit, base } = parse(input)
  const next = base.slice()
  const [share, reach] = [random.pick([0.005, 0.05, 0.3, 1]), span(random, 256)]
  for (let at = 0; at < next.length; at += unit) {
    if (random.chance(share)) next[at + (random.chance(0.9) ? 0 : random.below(unit))] += 1 + random.below(reach)
  }
  const [low, high] = [random.below(256), random.pick([0, 5, 120, 255])].sort((a, b) => a - b)
  const parameters = { low, high, shift: span(random, 32) - 1, pivot: span(random, 512) - 1 }
  const writers = [
    () => encodeBlock(dtype, base, next),
    () => ({ codec: SPARSE, bytes: writeSparse(dtype, base, next, parameters) }),
    () => ({ codec: DENSE, bytes: writeDense(dtype, base, next, random.below(2)) }),
  ]
  const { codec, bytes } = writers[base.length < 10_000 && random.chance(0.4) ? 1 + random.below(2) : 0]()
  return Buffer.concat([header.fill(codec, 1, 2), bytes])
}

export const target: Target = {
  // The kernel is WebAssembly and has no counters, so the reference's branches stand in for its own.
  covers: /\/block-codec\.js|reference\//,
  seeds() {
    const random = new Random(1)
    const seed = (dtype: number, size: number) =>
      encodeAnew(Buffer.of(dtype, 0, random.below(BASES.length), size >> 8, size), random)
    const small = NAMES.flatMap((_, dtype) => [9, 64, 129, 513, 1025].map((size) => seed(dtype, size)))
    return [...small, seed(NAMES.indexOf('F32'), NEARLY_FULL), seed(NAMES.indexOf('F64'), NEARLY_FULL + 1)]
  },
  mutate(input, random) {
    if (random.chance(0.2)) return encodeAnew(input, random)
    const at = HEADER_BYTES + span(random, input.length - HEADER_BYTES) - 1
    return Buffer.from(input).fill(input[at] ^ (1 << random.below(8)), at, at + 1)
  },
  expansion: (input) => parse(input).base.length,
  run(input) {
    const { dtype, base, codec, bytes } = parse(input)
    const decode = () => decodeBlock(dtype, base, { codec, bytes }).slice()
    const isInReference = codec <= DENSE || codec === STEPS || codec === XOR
    const result = isInReference ? agree(decode, () => readBlock(dtype, base, codec, bytes)) : decode()
    const again = encodeBlock(dtype, base, result)
    assertSameBytes(decodeBlock(dtype, base, { ...again, bytes: again.bytes.slice() }), result, 'A round trip differs')
    return `${'abcdefghijklmnopqrstuvwxyz'[NAMES.indexOf(dtype)]} ${codec} ${again.codec}`
  },
}
