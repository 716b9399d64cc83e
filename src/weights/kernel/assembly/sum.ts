// The sums of docs/codecs.md.
import { INDICES, KEYS, NEW_VALUES, OLD_VALUES } from './memory'
import { unitAt } from './units'

/** Two keys for each 64-bit word of a block: the outputs of SplitMix64 from the seed 0. */
export function makeKeys(): void {
  let state: u64 = 0
  for (let at: usize = 0; at < 512 * 1024; at += 8) {
    state += 0x9e3779b97f4a7c15
    let key = (state ^ (state >> 30)) * 0xbf58476d1ce4e5b9
    key = (key ^ (key >> 27)) * 0x94d049bb133111eb
    store<u64>(at, key ^ (key >> 31), KEYS)
  }
}

/** Of a block that is padded with zeros. */
export function sumOf(block: usize, bytes: usize): i64 {
  let sum: i64 = 0
  for (let at: usize = 0; at < bytes; at += 32) {
    const word = block + at
    const key = at * 2
    sum += load<i64>(word) * load<i64>(key, KEYS) + i64(load<i32>(word, 4)) * load<i64>(key, KEYS + 8)
    sum += load<i64>(word, 8) * load<i64>(key, KEYS + 16) + i64(load<i32>(word, 12)) * load<i64>(key, KEYS + 24)
    sum += load<i64>(word, 16) * load<i64>(key, KEYS + 32) + i64(load<i32>(word, 20)) * load<i64>(key, KEYS + 40)
    sum += load<i64>(word, 24) * load<i64>(key, KEYS + 48) + i64(load<i32>(word, 28)) * load<i64>(key, KEYS + 56)
  }
  return sum
}

/** What the listed changes add to their block's sum. */
export function sumOfChanges<T>(count: usize): i64 {
  let sum: i64 = 0
  for (let i: usize = 0; i < count; i++) {
    const offset = usize(load<u32>(i * 4, INDICES)) * sizeof<T>()
    const shift = u64(offset & 7) * 8
    const before = i64(unitAt<T>(OLD_VALUES, i) << shift)
    const after = i64(unitAt<T>(NEW_VALUES, i) << shift)
    const key = (offset & ~7) * 2
    sum += (after - before) * load<i64>(key, KEYS) + ((after >> 32) - (before >> 32)) * load<i64>(key, KEYS + 8)
  }
  return sum
}
