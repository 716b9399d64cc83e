const ROWS = 10

/** A bar for each round, from 0 to 100 percent, with a dotted line across at each mark. */
export function chart(values: number[], rounds: number, marks: Record<string, number>): string[] {
  const rowOf = (value: number): number => Math.max(0, Math.ceil((value * ROWS) / 100) - 1)
  const lines = Array.from({ length: ROWS }, (_, row) => {
    const labels = Object.entries(marks).flatMap(([name, value]) =>
      rowOf(value) === row ? `${name} ${value.toFixed(1)}%` : [],
    )
    const bars = Array.from({ length: rounds }, (_, round) => {
      const eighths = Math.min(8, Math.round((((values[round] ?? 0) * ROWS) / 100 - row) * 8))
      return eighths > 0 ? '▁▂▃▄▅▆▇█'[eighths - 1] : labels.length > 0 ? '·' : ' '
    })
    return `${String(((row + 1) * 100) / ROWS).padStart(3)}% │${bars.join('')} ${labels.join(', ')}`.trimEnd()
  })
  const axis = [`     └${'─'.repeat(rounds)}`, `      ${'round 1'.padEnd(rounds - String(rounds).length)}${rounds}`]
  return [...lines.reverse(), ...axis]
}
