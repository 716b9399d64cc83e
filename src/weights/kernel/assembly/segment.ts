// A segment of a compressed piece (docs/codecs.md): four planes, of every fourth byte.
import { BASE, CODED, PLANES } from './memory'
import { decodePlane, encodePlane } from './plane'

/** Not a power of two, so that the planes do not compete for the same cache sets. */
const STRIDE: usize = 64 * 1024 + 320

function planeLength(length: usize, plane: usize): usize {
  return (length + 3 - plane) >> 2
}

function evenBytes(a: v128, b: v128): v128 {
  return v128.shuffle<u8>(a, b, 0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30)
}

function oddBytes(a: v128, b: v128): v128 {
  return v128.shuffle<u8>(a, b, 1, 3, 5, 7, 9, 11, 13, 15, 17, 19, 21, 23, 25, 27, 29, 31)
}

function zipLow(a: v128, b: v128): v128 {
  return v128.shuffle<u8>(a, b, 0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23)
}

function zipHigh(a: v128, b: v128): v128 {
  return v128.shuffle<u8>(a, b, 8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31)
}

/** Codes BASE into CODED, and returns the length. */
export function encodeSegment(length: usize): usize {
  for (let at: usize = 0; at < length; at += 64) {
    const a = v128.load(at, BASE)
    const b = v128.load(at, BASE + 16)
    const c = v128.load(at, BASE + 32)
    const d = v128.load(at, BASE + 48)
    const even0 = evenBytes(a, b)
    const even1 = evenBytes(c, d)
    const odd0 = oddBytes(a, b)
    const odd1 = oddBytes(c, d)
    v128.store(at >> 2, evenBytes(even0, even1), PLANES)
    v128.store(at >> 2, evenBytes(odd0, odd1), PLANES + STRIDE)
    v128.store(at >> 2, oddBytes(even0, even1), PLANES + 2 * STRIDE)
    v128.store(at >> 2, oddBytes(odd0, odd1), PLANES + 3 * STRIDE)
  }
  let end = CODED
  for (let plane: usize = 0; plane < 4; plane++) {
    end = encodePlane(PLANES + plane * STRIDE, planeLength(length, plane), end)
  }
  return end - CODED
}

/** Decodes CODED into BASE. Returns false for damage. */
export function decodeSegment(codedLength: usize, length: usize): bool {
  let from = CODED
  for (let plane: usize = 0; plane < 4; plane++) {
    from = decodePlane(from, CODED + codedLength, PLANES + plane * STRIDE, planeLength(length, plane))
    if (from === 0) return false
  }
  for (let at: usize = 0; at < length; at += 64) {
    const a = v128.load(at >> 2, PLANES)
    const b = v128.load(at >> 2, PLANES + STRIDE)
    const c = v128.load(at >> 2, PLANES + 2 * STRIDE)
    const d = v128.load(at >> 2, PLANES + 3 * STRIDE)
    const even0 = zipLow(a, c)
    const even1 = zipHigh(a, c)
    const odd0 = zipLow(b, d)
    const odd1 = zipHigh(b, d)
    v128.store(at, zipLow(even0, odd0), BASE)
    v128.store(at, zipHigh(even0, odd0), BASE + 16)
    v128.store(at, zipLow(even1, odd1), BASE + 32)
    v128.store(at, zipHigh(even1, odd1), BASE + 48)
  }
  return from === CODED + codedLength
}
