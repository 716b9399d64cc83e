import { expect, test } from 'vitest'
import { castSource } from '../../src/weights/tensors/cast.js'
import { DTYPES } from '../../src/weights/tensors/dtypes.js'
import { f32BitsTable, isFloat, narrowRounder } from '../../src/weights/tensors/floats.js'
import { readTensors, sourceOfTensors } from '../../src/weights/tensors/tensors.js'

test.each([
  ['F64', 1 + 2 ** -8 + 2 ** -52, 'BF16', 0x3f81],
  ['F64', 1 + 2 ** -11 + 2 ** -52, 'F16', 0x3c01],
  ['F32', 1 + 2 ** -8, 'BF16', 0x3f80],
  ['F32', 3.4e38, 'BF16', 0x7f80],
  ['F32', Number.NaN, 'BF16', 0x7fc0],
  ['F32', 65520, 'F16', 0x7c00],
  ['F32', -(2 ** -25), 'F16', 0x8000],
  ['F32', 3 * 2 ** -25, 'F16', 2],
])('%s %d casts to %s', async (dtype, value, to, bits) => {
  const source = sourceOfTensors({ t: { dtype, shape: [], data: DTYPES[dtype].array.of(value) } })
  expect((await readTensors(castSource(source, to, [], true))).get('t').data).toEqual(Uint16Array.of(bits))
})

test.each(Object.keys(DTYPES).filter((d) => isFloat(d) && DTYPES[d].bits <= 16))(
  '%s values round to themselves',
  (d) => {
    const round = narrowRounder(d)
    const values = new Float32Array(f32BitsTable(d).buffer)
    expect(values.findIndex((value, code) => !Number.isNaN(value) && round(value) !== code)).toBe(-1)
  },
)
