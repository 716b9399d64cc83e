// An input is SPFC of either format, which goes to all three readers: of a push, of the library and of a file.
import assert from 'node:assert/strict'
import { crc32 } from 'node:zlib'
import { hasCode } from '../../../src/errors.js'
import { parsePayload } from '../../../src/framing/payload.js'
import { openSpfc } from '../../../src/framing/spfc-read.js'
import { decodeCheckpoint, decodeDelta, encodeCheckpoint, encodeDelta } from '../../../src/spfc.js'
import { DTYPES } from '../../../src/weights/tensors/dtypes.js'
import { BLOCK_BYTES } from '../../../src/weights/tensors/layout.js'
import { bytesOf, readTensors } from '../../../src/weights/tensors/tensors.js'
import { trainingStep } from '../../weights/codec-samples.js'
import { assertSameBytes } from '../agree.js'
import { fixtures } from '../fixtures.js'
import { mutateBytes } from '../mutate-bytes.js'
import type { Target } from '../target.js'

const HEADER_AT = 16

function model(side: 0 | 1) {
  const sparse = { dtype: 'BF16', shape: [10, 20], data: trainingStep('BF16', 200, 1e-5)[side] }
  return {
    sparse,
    tied: { ...sparse, tiedTo: 'sparse' },
    dense: { dtype: 'F32', shape: [64], data: trainingStep('F32', 64, 1e-5)[side] },
    raw: { dtype: 'I8', shape: [], data: Int8Array.of(side) },
    packed: { dtype: 'F4', shape: [2, 2], data: new Uint8Array(2) },
    empty: { dtype: 'F64', shape: [3, 0], data: new Uint8Array(0) },
  }
}

const BASE = model(0)

function decode(input: Buffer) {
  return input[7] === 2 && input[HEADER_AT] & 1 ? decodeDelta(input, BASE) : decodeCheckpoint(input)
}

function assertSameTensors(actual, expected, fault: string): void {
  assert(actual.size === expected.size, fault)
  for (const [name, { data }] of expected) assertSameBytes(bytesOf(actual.get(name).data), bytesOf(data), fault)
}

/** The tensors, or nothing if they are refused by name. */
async function tensorsOf(open: () => unknown) {
  try {
    return await readTensors((await open()).source)
  } catch (error) {
    if (error.name !== 'WeightSyncError' || hasCode(error, 'internal')) throw error
  }
}

export const target: Target = {
  covers: /framing\/(payload|spfc-(codec|fields|read|v1|v2-body|v2-header))\.js|weights\/(layout|dtypes)\.js/,
  words: [...Object.keys(DTYPES).map((name) => String.fromCharCode(name.length) + name), '\xff\xff\xff\xff\0\0\0\x08'],
  seeds() {
    const labels = { model: 'policy', step: 7, metadata: { a: 'b', c: '模型' } }
    const twoBlocks = { w: { dtype: 'F32', shape: [BLOCK_BYTES / 4 + 1], data: new Uint8Array(BLOCK_BYTES + 4) } }
    const old = fixtures(/\.spfc$/)
    return [
      ...old,
      ...old.map((bytes) => encodeCheckpoint(decodeCheckpoint(bytes))),
      ...[1, 2].map((format) => encodeCheckpoint({ model: '', tensors: twoBlocks }, { format })),
      encodeCheckpoint({ ...labels, tensors: BASE }),
      encodeDelta({ ...labels, base: BASE, tensors: model(1) }),
      encodeDelta({ model: 'm', base: BASE, tensors: BASE }),
    ]
  },
  mutate(input, random, other) {
    if (input[7] !== 2) return mutateBytes(input, random, other)
    const end = HEADER_AT + input.readUInt32BE(8)
    const header = mutateBytes(input.subarray(HEADER_AT, end), random, other, target.words)
    const mutant = Buffer.concat([input.subarray(0, HEADER_AT), header, input.subarray(end)])
    mutant.writeUInt32BE(header.length, 8)
    return mutant
  },
  repair(input) {
    if (input[7] !== 2) return
    input.writeUInt32BE(crc32(input.subarray(HEADER_AT, HEADER_AT + input.readUInt32BE(8))), 12)
    try {
      decode(input)
    } catch (error) {
      const [, checksum] = /gives weights with checksum (\w+)/.exec(error.message)
      input.write(checksum, input.length - 8, 'hex')
    }
  },
  async run(input) {
    const isDelta = input[7] === 2 && input[HEADER_AT] & 1
    const fromFile = await tensorsOf(() => openSpfc(input.length, async (at, size) => input.subarray(at, at + size)))
    if (isDelta) {
      assert(!fromFile && parsePayload(input).kind === 'delta', 'A delta is taken for a checkpoint')
      const decoded = decodeDelta(input, BASE)
      const again = decodeDelta(encodeDelta({ ...decoded, base: BASE }), BASE)
      assertSameTensors(again.tensors, decoded.tensors, 'A round trip differs')
      return 'delta'
    }
    const fromPush = await tensorsOf(() => parsePayload(input))
    assert(!fromFile === !fromPush, 'The readers disagree on whether it is valid')
    const decoded = decodeCheckpoint(input)
    assert(fromPush, 'The readers disagree on whether it is valid')
    const again = encodeCheckpoint(decoded, { format: decoded.format })
    if (decoded.format === 1) assertSameBytes(again, input, 'SPFC 1 is not written as it was read')
    for (const tensors of [fromFile, fromPush, decodeCheckpoint(again).tensors]) {
      assertSameTensors(tensors, decoded.tensors, 'The readers give different tensors')
    }
    return decoded.format === 1 ? 'old checkpoint' : 'checkpoint'
  },
}
