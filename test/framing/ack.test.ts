import { expect, test } from 'vitest'
import { decodeAck, encodeAck, makeAck } from '../../src/framing/ack.js'

const facts = { from: 'peer', bytesReceived: 9, validFormat: true }
const busy = makeAck({ ...facts, error: { code: 'busy', message: 'Later.' } })

test('an ack is applied only without an error, and survives the wire', () => {
  expect(makeAck(facts)).toMatchObject({ applied: true, status: 'applied', code: 'applied', error: null })
  expect(busy).toMatchObject({ applied: false, status: 'accepted', retryable: true })
  expect(decodeAck(encodeAck(busy))).toEqual(busy)
})

test('seven fields are enough, an unknown code is tolerated, and nonsense is not', () => {
  const { code, retryable, version, ...seven } = busy
  expect(decodeAck(encodeAck(seven))).toMatchObject({ code: 'internal', retryable: false, version: null })
  expect(decodeAck(encodeAck({ ...busy, code: 'new' }))).toMatchObject({ code: 'internal', retryable: true })
  for (const bad of [null, {}, { ...busy, applied: true }]) expect(() => decodeAck(encodeAck(bad))).toThrow(/valid ack/)
})
