// Canonical Huffman codes over bytes.

export const MAX_CODE_BITS: u32 = 11

/** For each symbol: its count as a u32, its code length as a byte (0 if unused), and its code as a u16. */
export const COUNTS = memory.data(256 * 4, 16)
export const LENGTHS = memory.data(256, 16)
export const CODES = memory.data(256 * 2, 16)

const MORE_COUNTS = memory.data(3 * 256 * 4, 16)
/** The used symbols as count * 256 + symbol, ascending. */
const SORTED = memory.data(256 * 4, 16)
/** The tree's nodes, leaves first. */
const WEIGHTS = memory.data(512 * 4, 16)
const PARENTS = memory.data(512 * 4, 16)
const NEXT_CODES = memory.data(16 * 4, 16)

function increment(table: usize, symbol: u32): void {
  store<u32>(table + symbol * 4, load<u32>(table + symbol * 4) + 1)
}

export function countSymbols(from: usize, length: usize): void {
  memory.fill(COUNTS, 0, 1024)
  memory.fill(MORE_COUNTS, 0, 3 * 1024)
  const end = from + length
  let at = from
  // Four tables, so that a run of one symbol does not wait on one counter.
  for (; at + 4 <= end; at += 4) {
    increment(COUNTS, load<u8>(at))
    increment(MORE_COUNTS, load<u8>(at, 1))
    increment(MORE_COUNTS + 1024, load<u8>(at, 2))
    increment(MORE_COUNTS + 2048, load<u8>(at, 3))
  }
  for (; at < end; at++) increment(COUNTS, load<u8>(at))
  for (let i: usize = 0; i < 3 * 1024; i += 16) {
    v128.store(COUNTS + (i & 1023), i32x4.add(v128.load(COUNTS + (i & 1023)), v128.load(MORE_COUNTS + i)))
  }
}

function sortSymbols(): usize {
  let used: usize = 0
  for (let symbol: u32 = 0; symbol < 256; symbol++) {
    const entry = (load<u32>(COUNTS + symbol * 4) << 8) | symbol
    if (entry < 256) continue
    let at = SORTED + used++ * 4
    for (; at > SORTED && load<u32>(at - 4) > entry; at -= 4) store<u32>(at, load<u32>(at - 4))
    store<u32>(at, entry)
  }
  return used
}

/** Builds the tree with counts of at least `floor`, and returns its depth. */
function buildTree(used: usize, floor: u32): u32 {
  for (let i: usize = 0; i < used; i++) store<u32>(WEIGHTS + i * 4, max(floor, load<u32>(SORTED + i * 4) >> 8))
  const root = used * 2 - 2
  let leaf: usize = 0
  let inner = used
  for (let node = used; node <= root; node++) {
    let weight: u32 = 0
    for (let side = 0; side < 2; side++) {
      const takeLeaf =
        leaf < used && (inner === node || load<u32>(WEIGHTS + leaf * 4) <= load<u32>(WEIGHTS + inner * 4))
      const child = takeLeaf ? leaf++ : inner++
      weight += load<u32>(WEIGHTS + child * 4)
      store<u32>(PARENTS + child * 4, node)
    }
    store<u32>(WEIGHTS + node * 4, weight)
  }
  // From the root down, each node's weight gives way to its depth.
  store<u32>(WEIGHTS + root * 4, 0)
  let deepest: u32 = 0
  for (let node = root; node-- > 0; ) {
    const depth = load<u32>(WEIGHTS + load<u32>(PARENTS + node * 4) * 4) + 1
    store<u32>(WEIGHTS + node * 4, depth)
    if (node < used) store<u8>(LENGTHS + load<u8>(SORTED + node * 4), depth)
    deepest = max(deepest, depth)
  }
  return deepest
}

/** Fills LENGTHS from COUNTS, which add up to `total`. Returns the coded size in bits: 0 for a lone symbol. */
export function chooseLengths(total: usize): usize {
  memory.fill(LENGTHS, 0, 256)
  const used = sortSymbols()
  if (used < 2) return 0
  let floor = u32(total >> MAX_CODE_BITS) + 1
  while (buildTree(used, floor) > MAX_CODE_BITS) floor += (floor >> 1) + 1
  let bits: usize = 0
  for (let symbol: usize = 0; symbol < 256; symbol++) {
    bits += load<u32>(COUNTS + symbol * 4) * load<u8>(LENGTHS + symbol)
  }
  return bits
}

/** Fills CODES from LENGTHS, reversed for the bit stream. Returns whether the lengths make a complete code. */
export function assignCodes(): bool {
  memory.fill(NEXT_CODES, 0, 16 * 4)
  for (let symbol: usize = 0; symbol < 256; symbol++) {
    const length = u32(load<u8>(LENGTHS + symbol))
    if (length > MAX_CODE_BITS) return false
    increment(NEXT_CODES, length)
  }
  let code: u32 = 0
  for (let length: u32 = 1; length <= MAX_CODE_BITS; length++) {
    const count = load<u32>(NEXT_CODES + length * 4)
    store<u32>(NEXT_CODES + length * 4, code * 2)
    code = code * 2 + count
  }
  if (code !== 1 << MAX_CODE_BITS) return false
  for (let symbol: usize = 0; symbol < 256; symbol++) {
    const length = u32(load<u8>(LENGTHS + symbol))
    const forward = load<u32>(NEXT_CODES + length * 4)
    increment(NEXT_CODES, length)
    let reversed: u32 = 0
    for (let bit: u32 = 0; bit < length; bit++) reversed = (reversed << 1) | ((forward >> bit) & 1)
    store<u16>(CODES + symbol * 2, reversed)
  }
  return true
}
