// The WEIGHTSYNC_* variables of `run`.

import { holdsTicket } from '../daemon/log/redact.js'
import { HOOK_VARIABLES } from '../daemon/sinks/hook.js'
import { quote, WeightSyncError } from '../errors.js'
import { nearest } from '../nearest.js'

const PREFIX = 'WEIGHTSYNC_'

export const variableOf = (flag: string): string => `${PREFIX}${flag.toUpperCase().replaceAll('-', '_')}`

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
