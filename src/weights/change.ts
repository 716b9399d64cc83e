/** Which units (see `unitBytes`) of a tensor may differ: ascending indices without repeats, or any of them. */
export type Change = Uint32Array | 'whole'

export function unite(a: Change | undefined, b: Change): Change {
  if (a === undefined) return b
  if (a === 'whole' || b === 'whole') return 'whole'
  const united = new Uint32Array(a.length + b.length)
  let count = 0
  for (let i = 0, j = 0; i < a.length || j < b.length; ) {
    const next = j === b.length || (i < a.length && a[i] < b[j]) ? a[i] : b[j]
    if (i < a.length && a[i] === next) i++
    if (j < b.length && b[j] === next) j++
    united[count++] = next
  }
  return united.subarray(0, count)
}
