import { once } from 'node:events'
import { join } from 'node:path'
import { CLI, MODEL } from './daemon.js'
import type { Mesh } from './mesh.js'
import type { Screen } from './screen.js'

function shellWord(text: string): string {
  if (process.platform === 'win32') return /^[\w.:\\/-]+$/.test(text) ? text : `"${text}"`
  return /^[\w./@-]+$/.test(text) ? text : `'${text.replaceAll("'", "'\\''")}'`
}

/** Prints commands that work as they stand, installed or not, and waits for Ctrl-C. */
export async function keepRunning({ daemons, folder, signal }: Mesh, screen: Screen): Promise<void> {
  const up = daemons.filter(({ state }) => state === 'up')
  const [first, last] = [up[0], up[up.length - 1]].map(({ context }) => context.dir)
  const file = join(folder, 'latest.safetensors')
  const commands = [
    ['status', '--dir', last],
    ['log', MODEL, '--dir', last],
    ['export', MODEL, file, '--dir', last],
    ['inspect', file],
    ['rollback', MODEL, '1', '--wait', '--dir', first],
    ['publish', MODEL, file, '--wait', '--dir', first],
  ].map((args) => ['node', CLI, ...args].map(shellWord).join(' '))
  // From here on the daemons are the user's, to kill as well.
  for (const daemon of daemons) daemon.removeAllListeners('crash')
  const invitation = 'The mesh stays up until Ctrl-C. In another terminal, try:'
  screen.say('keeping', { commands }, '', invitation, ...commands.map((command) => `  ${command}`))
  const alive = setInterval(() => {}, 2 ** 30)
  if (!signal.aborted) await once(signal, 'abort')
  clearInterval(alive)
}
