// Results go to stdout, and everything else to stderr. All text passes through `printable` here.
import { errorJson, toJson } from '../daemon/json.js'
import { redact } from '../daemon/log/redact.js'
import { formatBytes, printable, type WeightSyncError } from '../errors.js'
import type { Progress } from '../node/api.js'

const REDRAW_MS = 100
const PHASES: Record<Progress['phase'], string> = {
  read: 'Reading',
  encode: 'Encoding',
  fetch: 'Fetching',
  rebuild: 'Rebuilding',
  write: 'Writing',
  wait: 'Waiting',
}

let barShown = false

function clearBar(): void {
  if (barShown) process.stderr.write('\r\x1b[K')
  barShown = false
}

function writeLines(stream: NodeJS.WriteStream, lines: string[]): void {
  clearBar()
  stream.write(lines.map((line) => `${printable(line)}\n`).join(''))
}

export const exitCodeOf = ({ code }: WeightSyncError): number => (code === 'bad_argument' ? 2 : 1)

export function reportError(error: WeightSyncError, json: boolean): void {
  if (json) writeLines(process.stdout, [redact(toJson({ ...error.details, error: errorJson(error) }))])
  writeLines(process.stderr, [redact(`error: ${error.message} [${error.code}]`)])
}

export class Output {
  readonly json: boolean
  #drawn = performance.now()

  constructor(json: boolean) {
    this.json = json
  }

  /** One line of JSON with `--json`, and otherwise these lines. */
  result(value: unknown, lines: string | string[]): void {
    writeLines(process.stdout, this.json ? [toJson(value)] : [lines].flat())
  }

  note(...lines: string[]): void {
    if (lines.length > 0) writeLines(process.stderr, lines.map(redact))
  }

  /** Draws a bar if stderr is a terminal. The next line of output erases it. */
  readonly progress = ({ phase, done, total }: Progress, label = PHASES[phase]): void => {
    const now = performance.now()
    if (!process.stderr.isTTY || process.env.TERM === 'dumb') return
    if (now - this.#drawn < REDRAW_MS && phase !== 'wait') return
    this.#drawn = now
    const counts = phase === 'wait' ? `${done} of ${total}` : `${formatBytes(done)} of ${formatBytes(total)}`
    const columns = (process.stderr.columns || 80) - 1
    const width = Math.max(0, Math.min(30, columns - label.length - 28))
    const filled = Math.round(width * (total > 0 ? Math.min(1, done / total) : 0))
    const line = `${label} ${'█'.repeat(filled)}${'░'.repeat(width - filled)} ${counts}`
    process.stderr.write(`\r${line.slice(0, columns)}\x1b[K`)
    barShown = true
  }
}
