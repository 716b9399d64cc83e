// What a misspelt name was meant to be.

/** Insertions, deletions, replacements and swaps of neighbours. */
function editDistance(a: string, b: string): number {
  const rows = [Array.from({ length: b.length + 1 }, (_, j) => j)]
  for (let i = 1; i <= a.length; i++) {
    const row = [i]
    for (let j = 1; j <= b.length; j++) {
      row[j] = Math.min(rows[i - 1][j] + 1, row[j - 1] + 1, rows[i - 1][j - 1] + Number(a[i - 1] !== b[j - 1]))
      if (i > 1 && j > 1 && a[i - 1] === b[j - 2] && a[i - 2] === b[j - 1]) {
        row[j] = Math.min(row[j], rows[i - 2][j - 2] + 1)
      }
    }
    rows.push(row)
  }
  return rows[a.length][b.length]
}

/** The name that `typed` most likely means. A short one allows one slip, and a long one two. */
export function nearest(typed: string, names: readonly string[], spell = (name: string) => name): string | undefined {
  const slips = (name: string): number => editDistance(typed.slice(0, 100).toUpperCase(), spell(name).toUpperCase())
  return names.filter((name) => slips(name) <= (name.length > 5 ? 2 : 1)).sort((a, b) => slips(a) - slips(b))[0]
}
