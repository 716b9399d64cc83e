// The WEIGHTSYNC_* variables of `run`.
import { HOOK_VARIABLES } from '../daemon/hook.js'
import { holdsTicket } from '../daemon/redact.js'
import { quote, WeightSyncError } from '../errors.js'

const PREFIX = 'WEIGHTSYNC_'

export const variableOf = (flag: string): string => `${PREFIX}${flag.toUpperCase().replaceAll('-', '_')}`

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

/** The flag or setting that `typed` most likely means. A short one allows one slip, and a long one two. */
export function nearest(typed: string, names: readonly string[], spell = (name: string) => name): string | undefined {
  const slips = (name: string): number => editDistance(typed.slice(0, 100).toUpperCase(), spell(name).toUpperCase())
  return names.filter((name) => slips(name) <= (name.length > 5 ? 2 : 1)).sort((a, b) => slips(a) - slips(b))[0]
}

/**
 * Throws for a variable that is a slip away from a flag's, since a lost WEIGHTSYNC_JOIN would found a new mesh.
 * Returns the other unknown ones, which may be no fault: Kubernetes sets WEIGHTSYNC_PORT for a service of that name.
 */
export function checkVariables(flags: readonly string[]): string[] {
  const known = flags.map(variableOf)
  const unknown = Object.keys(process.env).filter((name) => !known.includes(name) && !HOOK_VARIABLES.test(name))
  for (const name of unknown) {
    const ticket = name.startsWith(PREFIX) && holdsTicket(process.env[name] ?? '') && !process.env.WEIGHTSYNC_JOIN
    const meant = nearest(name, flags, variableOf) ?? (ticket ? 'join' : undefined)
    if (meant)
      throw new WeightSyncError('bad_argument', `Unknown variable ${quote(name)}. Did you mean ${variableOf(meant)}?`)
  }
  return unknown.filter((name) => name.startsWith(PREFIX))
}
