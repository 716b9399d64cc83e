// The kernel's exports. Each picks the code for the width of a unit, in bytes; ../kernel.ts states the contracts.
import { decodeDense, encodeDense } from './dense'
import { anyNonFinite } from './floats'
import { decodeSparse } from './format-1/sparse'
import { applySteps, decodeSteps, encodeSteps, listTally, takeSteps, tallySteps } from './steps'
import { sumOfChanges } from './sum'
import { compare, dropUnchanged, gather, pickFromBase } from './units'

export { movementBF16, movementF16, movementF32, movementF64 } from './floats'
export { xxh3 } from './format-1/xxh3'
export { BASE, CODED, CODED_DENSE, INDICES, NEW_VALUES, NEXT, OLD_VALUES, RESULT, ZEROS } from './memory'
export { decodeSegment, encodeSegment } from './segment'
export { makeKeys, sumOf } from './sum'
export { xorInto } from './units'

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

export function pickOlds(unit: u32, count: usize): void {
  if (unit === 1) pickFromBase<u8>(count)
  else if (unit === 2) pickFromBase<u16>(count)
  else if (unit === 4) pickFromBase<u32>(count)
  else pickFromBase<u64>(count)
}

export function keepChanges(unit: u32, count: usize): usize {
  if (unit === 1) return dropUnchanged<u8>(count)
  if (unit === 2) return dropUnchanged<u16>(count)
  if (unit === 4) return dropUnchanged<u32>(count)
  return dropUnchanged<u64>(count)
}

export function sumChanges(unit: u32, count: usize): i64 {
  if (unit === 1) return sumOfChanges<u8>(count)
  if (unit === 2) return sumOfChanges<u16>(count)
  if (unit === 4) return sumOfChanges<u32>(count)
  return sumOfChanges<u64>(count)
}

export function writeSteps(unit: u32, count: usize): usize {
  if (unit === 1) return encodeSteps<u8>(count)
  if (unit === 2) return encodeSteps<u16>(count)
  if (unit === 4) return encodeSteps<u32>(count)
  return encodeSteps<u64>(count)
}

export function readSteps(unit: u32, units: usize, length: usize, sign: i32): usize {
  if (unit === 1) return decodeSteps<u8>(units, length, sign)
  if (unit === 2) return decodeSteps<u16>(units, length, sign)
  if (unit === 4) return decodeSteps<u32>(units, length, sign)
  return decodeSteps<u64>(units, length, sign)
}

export function stepResult(unit: u32, count: usize): void {
  if (unit === 1) applySteps<u8>(count)
  else if (unit === 2) applySteps<u16>(count)
  else if (unit === 4) applySteps<u32>(count)
  else applySteps<u64>(count)
}

export function stepValues(unit: u32, count: usize): void {
  if (unit === 1) takeSteps<u8>(count)
  else if (unit === 2) takeSteps<u16>(count)
  else if (unit === 4) takeSteps<u32>(count)
  else takeSteps<u64>(count)
}

export function addToTally(unit: u32, units: usize, count: usize, isFirst: bool): void {
  if (unit === 1) tallySteps<u8>(units, count, isFirst)
  else if (unit === 2) tallySteps<u16>(units, count, isFirst)
  else if (unit === 4) tallySteps<u32>(units, count, isFirst)
  else tallySteps<u64>(units, count, isFirst)
}

export function readTally(unit: u32, units: usize): usize {
  if (unit === 1) return listTally<u8>(units)
  if (unit === 2) return listTally<u16>(units)
  if (unit === 4) return listTally<u32>(units)
  return listTally<u64>(units)
}

export function writeDense(unit: u32, units: usize, shift: u32, mask: u32): usize {
  if (unit === 1) return encodeDense<u8>(units, shift, mask)
  if (unit === 2) return encodeDense<u16>(units, shift, mask)
  if (unit === 4) return encodeDense<u32>(units, shift, mask)
  return encodeDense<u64>(units, shift, mask)
}

export function readDense(unit: u32, units: usize, length: usize, shift: u32, mask: u32, sign: i32): bool {
  if (unit === 1) return decodeDense<u8>(units, length, shift, mask, sign)
  if (unit === 2) return decodeDense<u16>(units, length, shift, mask, sign)
  if (unit === 4) return decodeDense<u32>(units, length, shift, mask, sign)
  return decodeDense<u64>(units, length, shift, mask, sign)
}

export function readSparse(unit: u32, units: usize, length: usize, shift: u32, mask: u32): usize {
  if (unit === 1) return decodeSparse<u8>(units, length, shift, mask)
  if (unit === 2) return decodeSparse<u16>(units, length, shift, mask)
  if (unit === 4) return decodeSparse<u32>(units, length, shift, mask)
  return decodeSparse<u64>(units, length, shift, mask)
}

export function becameNonFinite(unit: u32, before: usize, after: usize, bytes: usize, mask: u64, pattern: u64): bool {
  if (unit === 1) return anyNonFinite<u8, u8>(before, after, bytes, mask, pattern)
  if (unit === 2) return anyNonFinite<u16, u16>(before, after, bytes, mask, pattern)
  if (unit === 4) return anyNonFinite<u32, u32>(before, after, bytes, mask, pattern)
  // A mask within 32 bits belongs to a complex number, and applies to both of its parts.
  if (mask >> 32 === 0) return anyNonFinite<u64, u32>(before, after, bytes, mask, pattern)
  return anyNonFinite<u64, u64>(before, after, bytes, mask, pattern)
}
