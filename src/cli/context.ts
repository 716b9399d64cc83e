import { homedir } from 'node:os'
import { join, resolve } from 'node:path'
import { WeightSyncError } from '../errors.js'
import { Output } from './output.js'

/** What every command is given. */
export interface Context {
  /** The data folder. */
  dir: string
  out: Output
  /** Aborts on SIGINT or SIGTERM. A second signal ends the process at once. */
  signal: AbortSignal
}

/** Shells leave `~` alone after `=`, and so do files of variables. */
export function absolutePath(path: string): string {
  return resolve(path.replace(/^~(?=$|[/\\])/, () => homedir()))
}

/** npm passes on the Ctrl-C that the terminal has already sent, so a repeat this soon is the same one. */
const ECHO_MS = 1000

export function createContext({ dir, json }: { dir?: string; json?: boolean }): Context {
  const interrupt = new AbortController()
  let first = 0
  for (const name of ['SIGINT', 'SIGTERM'] as const) {
    process.on(name, () => {
      first ||= performance.now()
      if (performance.now() - first > ECHO_MS) process.exit(1)
      interrupt.abort(new WeightSyncError('aborted', `Stopped by ${name}.`))
    })
  }
  return {
    dir: absolutePath(dir || process.env.WEIGHTSYNC_DIR || join(homedir(), '.weightsync')),
    out: new Output(json ?? false),
    signal: interrupt.signal,
  }
}
