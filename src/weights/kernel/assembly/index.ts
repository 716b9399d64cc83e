// The kernel's exports. Each picks the code for the width of a unit, in bytes; ../kernel.ts states the contracts.
import { decodeDense, encodeDense } from './dense'
import { anyNonFinite } from './floats'
import { decodeSparse } from './sparse-decode'
import { encodeSparse } from './sparse-encode'
import { compare, gather } from './units'

export { movementBF16, movementF16, movementF32, movementF64 } from './floats'
export { BASE, CODED, CODED_DENSE, INDICES, NEW_VALUES, NEXT, OLD_VALUES, RESULT, ZEROS } from './memory'
export { decodeSegment, encodeSegment } from './segment'
export { makeKeys, sumOf } from './sum'
export { xxh3 } from './xxh3'

export function compareUnits(unit: u32, units: usize): usize {
  if (unit === 1) return compare<u8>(units)
  if (unit === 2) return compare<u16>(units)
  if (unit === 4) return compare<u32>(units)
  return compare<u64>(units)
}

export function gatherChanges(unit: u32, units: usize): void {
  if (unit === 1) gather<u8>(units)
  else if (unit === 2) gather<u16>(units)
  else if (unit === 4) gather<u32>(units)
  else gather<u64>(units)
}

export function writeSparse(unit: u32, units: usize, changed: usize, shift: u32, mask: u32): usize {
  if (unit === 1) return encodeSparse<u8>(units, changed, shift, mask)
  if (unit === 2) return encodeSparse<u16>(units, changed, shift, mask)
  if (unit === 4) return encodeSparse<u32>(units, changed, shift, mask)
  return encodeSparse<u64>(units, changed, shift, mask)
}

export function readSparse(unit: u32, units: usize, length: usize, shift: u32, mask: u32): usize {
  if (unit === 1) return decodeSparse<u8>(units, length, shift, mask)
  if (unit === 2) return decodeSparse<u16>(units, length, shift, mask)
  if (unit === 4) return decodeSparse<u32>(units, length, shift, mask)
  return decodeSparse<u64>(units, length, shift, mask)
}

export function writeDense(unit: u32, units: usize, shift: u32, mask: u32): usize {
  if (unit === 1) return encodeDense<u8>(units, shift, mask)
  if (unit === 2) return encodeDense<u16>(units, shift, mask)
  if (unit === 4) return encodeDense<u32>(units, shift, mask)
  return encodeDense<u64>(units, shift, mask)
}

export function readDense(unit: u32, units: usize, length: usize, shift: u32, mask: u32): bool {
  if (unit === 1) return decodeDense<u8>(units, length, shift, mask)
  if (unit === 2) return decodeDense<u16>(units, length, shift, mask)
  if (unit === 4) return decodeDense<u32>(units, length, shift, mask)
  return decodeDense<u64>(units, length, shift, mask)
}

export function becameNonFinite(unit: u32, before: usize, after: usize, bytes: usize, mask: u64, pattern: u64): bool {
  if (unit === 1) return anyNonFinite<u8, u8>(before, after, bytes, mask, pattern)
  if (unit === 2) return anyNonFinite<u16, u16>(before, after, bytes, mask, pattern)
  if (unit === 4) return anyNonFinite<u32, u32>(before, after, bytes, mask, pattern)
  // A mask within 32 bits belongs to a complex number, and applies to both of its parts.
  if (mask >> 32 === 0) return anyNonFinite<u64, u32>(before, after, bytes, mask, pattern)
  return anyNonFinite<u64, u64>(before, after, bytes, mask, pattern)
}
