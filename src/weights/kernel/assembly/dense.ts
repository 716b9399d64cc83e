// The dense format of docs/codecs.md.
import { bitLength, bitsAt, finishWriting, lowBits, peek, startWriting, writeLong } from './bits'
import { BASE, CODED, CODED_DENSE, EXTRA_BITS, NEXT, PLANES, RESULT } from './memory'
import { decodePlane, encodePlane } from './plane'
import { exponentOf, setUnit, stepOf, unitAt, widthOf } from './units'

const SAMPLES: usize = 512
/** Two tables of a u32 for each symbol. */
const SAMPLE_COUNTS = memory.data(2 * 65 * 4, 16)

function zigzagAt<T>(index: usize): u64 {
  const step = stepOf<T>(unitAt<T>(BASE, index), unitAt<T>(NEXT, index))
  return u64((step << 1) ^ (step >> 63))
}

function symbolOf<T>(zigzag: u64, exponent: u32): u32 {
  return (((bitLength(zigzag) - 1 + exponent) & (widthOf<T>() - 1)) + 1) & -u32(zigzag !== 0)
}

/** Counts a symbol, and returns how often it came before. */
function tally(table: usize, symbol: u32): u32 {
  const before = load<u32>(table + symbol * 4)
  store<u32>(table + symbol * 4, before + 1)
  return before
}

/** An optimizer moves small and large weights equally far, but decay and scaling move them in proportion. */
function exponentsHelp<T>(units: usize, shift: u32, mask: u32): bool {
  memory.fill(SAMPLE_COUNTS, 0, 2 * 65 * 4)
  let lead: i32 = 0
  for (let index: usize = 0, stride = (units / SAMPLES) | 1; index < units; index += stride) {
    const zigzag = zigzagAt<T>(index)
    lead += tally(SAMPLE_COUNTS, symbolOf<T>(zigzag, exponentOf(unitAt<T>(BASE, index), shift, mask)))
    lead -= tally(SAMPLE_COUNTS + 65 * 4, symbolOf<T>(zigzag, 0))
  }
  return lead > 0
}

/** Fills PLANES with symbols and EXTRA_BITS with the rest, and returns where those end. */
function splitSteps<T>(units: usize, shift: u32, mask: u32): usize {
  let output = EXTRA_BITS
  let bits: u64 = 0
  let count: u64 = 0
  if (sizeof<T>() === 8) startWriting(output)
  for (let index: usize = 0; index < units; index++) {
    const zigzag = zigzagAt<T>(index)
    store<u8>(index, symbolOf<T>(zigzag, exponentOf(unitAt<T>(BASE, index), shift, mask)), PLANES)
    const extra = bitLength(zigzag >> 1)
    if (sizeof<T>() === 8) {
      writeLong(lowBits(zigzag, extra), extra)
    } else {
      bits |= lowBits(zigzag, extra) << count
      count += extra
      store<u64>(output, bits)
      output += usize(count >> 3)
      bits >>= count & 56
      count &= 7
    }
  }
  return sizeof<T>() === 8 ? finishWriting() : output + usize(count > 0)
}

/** Codes BASE and NEXT into CODED_DENSE, and returns the length. */
export function encodeDense<T>(units: usize, shift: u32, mask: u32): usize {
  const scaled = exponentsHelp<T>(units, shift, mask)
  store<u8>(CODED_DENSE, scaled)
  const extraBytes = splitSteps<T>(units, shift, scaled ? mask : 0) - EXTRA_BITS
  const planeEnd = encodePlane(PLANES, units, CODED_DENSE + 1)
  memory.copy(planeEnd, EXTRA_BITS, extraBytes)
  return planeEnd + extraBytes - CODED_DENSE
}

/** Patches RESULT from CODED. Returns false for damage. */
export function decodeDense<T>(units: usize, length: usize, shift: u32, dtypeMask: u32): bool {
  const planeEnd = decodePlane(CODED + 1, CODED + length, PLANES, units)
  if (planeEnd === 0 || load<u8>(CODED) > 1) return false
  const mask = load<u8>(CODED) === 1 ? dtypeMask : 0
  let position = planeEnd * 8
  for (let index: usize = 0; index < units; index++) {
    const before = unitAt<T>(RESULT, index)
    const symbol = u32(load<u8>(index, PLANES))
    if (symbol > widthOf<T>()) return false
    const moved = u32(symbol !== 0)
    const extra = (symbol - 1 - exponentOf(before, shift, mask)) & (widthOf<T>() - 1) & -moved
    const low = sizeof<T>() === 8 ? bitsAt(position, extra) : lowBits(peek(position), extra)
    const zigzag = low | (u64(moved) << u64(extra))
    position += extra
    setUnit<T>(RESULT, index, before + ((zigzag >> 1) ^ -(zigzag & 1)))
  }
  return (position + 7) >> 3 === CODED + length
}
