// The kernel never allocates. Its large buffers lie at fixed addresses, above the static data.

/** Four times the largest block: room for the widest list, and for a coded block that turns out too long. */
const REGION: usize = 4 * 256 * 1024 + 4096 + 320

/** Blocks, which the host pads with zeros to a multiple of 512 bytes, that is, of 64 units of any width. */
export const BASE: usize = REGION
export const NEXT: usize = 2 * REGION
/** A decoded block. Nothing else is kept here, so it survives hashing and encoding. */
export const RESULT: usize = 3 * REGION
/** Coded bytes. A decoder may read past their end before it notices damage, but never past the region's. */
export const CODED: usize = 4 * REGION

/** One bit a unit: whether it changed. */
export const CHANGED: usize = 5 * REGION
/** For each changed unit: its index as a u32, its old value and its new value. */
export const INDICES: usize = 6 * REGION
export const OLD_VALUES: usize = 7 * REGION
export const NEW_VALUES: usize = 8 * REGION

export const BANDS: usize = 9 * REGION
/** A u32 for each unit or change, handed from one loop to the next. */
export const WORK: usize = 10 * REGION
export const PLANES: usize = 11 * REGION
export const EXTRA_BITS: usize = 12 * REGION
/** A second candidate for a block's coded bytes. */
export const CODED_DENSE: usize = 13 * REGION
/** Never written. */
export const ZEROS: usize = 14 * REGION
/** Written once. They lie past the half of that region which zeros need. */
export const KEYS: usize = ZEROS + 512 * 1024

const PIN = memory.data(16, 16)

/** For a vector that a loop uses. V8 builds a splat anew on every turn, but keeps a loaded vector in its register. */
export function pinned(vector: v128): v128 {
  v128.store(PIN, vector)
  return v128.load(PIN)
}
