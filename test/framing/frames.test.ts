import fc from 'fast-check'
import { expect, test } from 'vitest'
import { WeightSyncError } from '../../src/errors.js'
import { decodeFrameHeader, decodeMessage, encodeFrameHeader, encodeMessage } from '../../src/framing/frames.js'
import { parseStrictJson } from '../../src/framing/strict-json.js'

const parse = (text) => parseStrictJson(Buffer.from(text), 'It')

test('a header is the type, and the length in big-endian', () => {
  const header = encodeFrameHeader({ type: 7, length: 0x81020304 })
  expect([...header]).toEqual([7, 0x81, 2, 3, 4])
  expect(decodeFrameHeader(header)).toEqual({ type: 7, length: 0x81020304 })
  expect(() => encodeFrameHeader({ type: 7, length: 2 ** 32 })).toThrow(/4 GiB/)
})

test('a message comes back as it went, and any other bytes give a named error', () => {
  const body = fc.jsonValue({ maxDepth: 4 }).filter((value) => !JSON.stringify(value).includes('__proto__'))
  const holds = (value, tail, junk) => {
    const decoded = decodeMessage(Buffer.concat(encodeMessage(value, [tail])))
    expect([JSON.stringify(decoded.body), [...decoded.tail]]).toEqual([JSON.stringify(value), [...tail]])
    expect(() => decodeMessage(Buffer.concat([Buffer.from([0, 0, 0, 9, 0x7d]), junk]))).toThrow(WeightSyncError)
  }
  fc.assert(fc.property(body, fc.uint8Array(), fc.uint8Array(), holds), { seed: 1 })
})

test('JSON that readers could take differently is refused', () => {
  expect(parse('{"a":{"a":"\\":\\\\"},"b":[{"a":1},{"a":2}]}').b).toHaveLength(2)
  expect(() => parse('{"a":1,"b":{},"\\u0061":2}')).toThrow(/duplicate key "a"/)
  expect(() => parse('{"__proto__":1}')).toThrow(/__proto__/)
  expect(() => parse(`${'['.repeat(33)}${']'.repeat(33)}`)).toThrow(/deeper/)
  expect(() => parseStrictJson(Buffer.from([0x22, 0xff, 0x22]), 'It')).toThrow(WeightSyncError)
})
