import { spawn } from 'node:child_process'
import { stripVTControlCharacters } from 'node:util'
import { quote } from '../../errors.js'
import type { Delivery, SinkNeeds } from '../../node/sinks/sink.js'
import { nameVersion } from '../../node/sinks/sink.js'
import { formatDuration } from '../setup/units.js'

const TIMEOUT_MS = 10 * 60_000
const KILL_AFTER_MS = 2000
const OUTPUT_CHARACTERS = 2000
const SHOWN_CHARACTERS = 500

/** None is a setting of `run`, so a `weightsync` command inside the hook behaves as it does outside. */
export const HOOK_VARIABLES = /^WEIGHTSYNC_VERSION_/

function environment({ version, path, folder }: Delivery, dir: string): NodeJS.ProcessEnv {
  const { model, seq, id, parent, kind, step, author, checksum } = version
  const facts = Object.entries({ model, seq, id, parent, kind, step, author, checksum, path, folder })
  return Object.fromEntries([
    ...Object.entries(process.env).filter(([name]) => !name.startsWith('WEIGHTSYNC_')),
    ['WEIGHTSYNC_DIR', dir],
    // No variable can hold a zero byte.
    ...facts.map(([name, value]) => [
      `WEIGHTSYNC_VERSION_${name.toUpperCase()}`,
      String(value ?? '').replaceAll('\0', '\ufffd'),
    ]),
  ])
}

/**
 * Runs the user's command in a shell. Facts reach it only as variables, so no name from a peer is ever parsed.
 * If it fails, returns how, as in "exited with 1. It printed: ...". It throws once the daemon is stopping.
 */
export async function runHook(
  flag: 'on-version' | 'reload',
  command: string,
  delivery: Delivery,
  { dir, log, signal }: SinkNeeds,
): Promise<string | undefined> {
  signal.throwIfAborted()
  const grouped = process.platform !== 'win32'
  const began = performance.now()
  const child = spawn(command, {
    shell: true,
    env: environment(delivery, dir),
    stdio: ['ignore', 'pipe', 'pipe'],
    detached: grouped,
    windowsHide: true,
  })
  let output = ''
  for (const stream of [child.stdout, child.stderr]) {
    stream.setEncoding('utf8').on('data', (text: string) => {
      output = (output + text).slice(-OUTPUT_CHARACTERS)
    })
  }

  const send = (name: NodeJS.Signals): void => {
    try {
      if (child.pid !== undefined) process.kill(grouped ? -child.pid : child.pid, name)
    } catch {
      // It has already gone.
    }
  }
  let timedOut = false
  const stop = (): void => {
    send('SIGTERM')
    clearTimeout(timer)
    timer = setTimeout(() => send('SIGKILL'), KILL_AFTER_MS)
  }
  let timer = setTimeout(() => {
    timedOut = true
    stop()
  }, TIMEOUT_MS)
  signal.addEventListener('abort', stop)
  // Not 'close': a server that the command starts in the background may keep the pipes open.
  const failure = await new Promise<string | undefined>((resolve) => {
    child.on('error', (error) => resolve(`could not start (${error.message})`))
    child.on('exit', (code, by) => {
      setImmediate(resolve, code === 0 ? undefined : by ? `was ended by ${by}` : `exited with ${code}`)
    })
  })
  clearTimeout(timer)
  signal.removeEventListener('abort', stop)
  signal.throwIfAborted()

  const { model, seq, id } = delivery.version
  const outcome = timedOut ? 'ran too long and was stopped' : (failure ?? 'finished')
  const printed = stripVTControlCharacters(output)
    .trim()
    .replace(/\s*\n\s*/g, ' | ')
  const said = printed && ` It printed: ${printed}`
  const message = `--${flag} for ${quote(model)} ${nameVersion(delivery.version)} ${outcome} after ${formatDuration(performance.now() - began)}.${said}`
  const ok = !failure && !timedOut
  log(ok ? 'info' : 'warn', flag === 'reload' ? flag : 'hook', message, { model, seq, id, ok, output })
  // The end of a traceback has the cause.
  const last = printed.length > SHOWN_CHARACTERS ? `…${printed.slice(-SHOWN_CHARACTERS)}` : printed
  return ok ? undefined : `${outcome}.${last && ` It printed: ${last}`}`
}
