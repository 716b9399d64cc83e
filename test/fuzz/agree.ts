import assert from 'node:assert/strict'
import { hasCode } from '../../src/errors.js'
import { Damage } from '../weights/reference/bits.js'

export function assertSameBytes(a: Uint8Array, b: Uint8Array, fault: string): void {
  assert(Buffer.compare(a, b) === 0, fault)
}

/** Both decoders must give the same bytes, or both refuse. Returns a copy of the bytes, or throws the product's error. */
export function agree(product: () => Uint8Array, reference: () => Uint8Array): Buffer {
  let expected: Uint8Array | undefined
  try {
    expected = reference()
  } catch (error) {
    if (!(error instanceof Damage)) throw error
  }
  try {
    const actual = Buffer.from(product())
    assert(expected, 'The product takes what the reference refuses')
    assertSameBytes(actual, expected, 'The product and the reference decode to different bytes')
    return actual
  } catch (error) {
    assert(!(expected && hasCode(error, 'malformed')), 'The product refuses what the reference takes')
    throw error
  }
}
