/** Some of a tensor's changed units (see `unitBytes`). */
export interface ChangePart {
  /** What the indices count from. */
  first: number
  /** Ascending. Without them, every unit from `first` on has changed. */
  indices?: Uint32Array
  count: number
  /** The new units, packed, if they are known. */
  values?: Uint8Array
}

/** Which units of a tensor may differ: those of its parts, which ascend, or any of them. */
export type Change = readonly ChangePart[] | 'whole'

/** One that lies on disk. */
export type FiledChange = () => Promise<Change>

export const loadChange = async (change: Change | FiledChange): Promise<Change> =>
  typeof change === 'function' ? change() : change

export const countOf = (parts: readonly ChangePart[]): number => parts.reduce((sum, { count }) => sum + count, 0)

/** Calls `visit` for each part that has some of the `count` changes from the `start`th on. */
function eachPart(
  parts: readonly ChangePart[],
  start: number,
  count: number,
  visit: (part: ChangePart, from: number, to: number, at: number) => void,
): void {
  let passed = 0
  for (const part of parts) {
    const [from, to] = [Math.max(0, start - passed), Math.min(part.count, start + count - passed)]
    if (from < to) visit(part, from, to, passed + from - start)
    passed += part.count
  }
}

function offsetIndices(
  { first, indices }: ChangePart,
  from: number,
  to: number,
  target: Uint32Array,
  at: number,
): void {
  if (indices) for (let i = from; i < to; i++) target[at + i - from] = first + indices[i]
  else for (let i = from; i < to; i++) target[at + i - from] = first + i
}

/** Fills `target` with the indices in the tensor, from the `start`th on. */
export function copyIndices(parts: readonly ChangePart[], start: number, target: Uint32Array): Uint32Array {
  eachPart(parts, start, target.length, (part, from, to, at) => offsetIndices(part, from, to, target, at))
  return target
}

/** Fills `target` with the new units, from the `start`th on. Every part has its values. */
export function copyValues(parts: readonly ChangePart[], unit: number, start: number, target: Uint8Array): Uint8Array {
  eachPart(parts, start, target.length / unit, ({ values }, from, to, at) =>
    target.set((values as Uint8Array).subarray(from * unit, to * unit), at * unit),
  )
  return target
}

/** Where either may differ. Of two, the values are not kept. */
export function unite(first: Change | undefined, second: Change): Change {
  if (first === undefined) return second
  if (first === 'whole' || second === 'whole') return 'whole'
  const [a, b] = [first, second].map((parts) => copyIndices(parts, 0, new Uint32Array(countOf(parts))))
  const united = new Uint32Array(a.length + b.length)
  let count = 0
  for (let i = 0, j = 0; i < a.length || j < b.length; ) {
    const next = j === b.length || (i < a.length && a[i] < b[j]) ? a[i] : b[j]
    if (i < a.length && a[i] === next) i++
    if (j < b.length && b[j] === next) j++
    united[count++] = next
  }
  return [{ first: 0, indices: united.subarray(0, count), count }]
}
