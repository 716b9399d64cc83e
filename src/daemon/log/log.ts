import type { Writable } from 'node:stream'
import { styleText } from 'node:util'
import { printable } from '../../errors.js'
import { toJson } from '../json.js'
import { redact } from './redact.js'

export const LOG_LEVELS = ['debug', 'info', 'warn', 'error'] as const
export type LogLevel = (typeof LOG_LEVELS)[number]

/** `message` says it all to a person. `event` and `fields` say it to a program. */
export type Log = (level: LogLevel, event: string, message: string, fields?: Record<string, unknown>) => void

const COLOURS = { debug: 'gray', info: 'green', warn: 'yellow', error: 'red' } as const
const MAX_BACKLOG_BYTES = 1024 * 1024

/** Lines are dropped, and counted, while the reader of `stream` is more than 1 MiB behind. */
export function createLog(stream: Writable, options: { level: LogLevel; json: boolean; colour?: boolean }): Log {
  let dropped = 0
  const write: Log = (level, event, message, fields) => {
    const time = new Date()
    const label = level.padEnd(5)
    const line = options.json
      ? toJson({ event, ...fields, level, time: time.toISOString(), message })
      : `${time.toTimeString().slice(0, 8)} ${options.colour ? styleText(COLOURS[level], label) : label} ${printable(message)}`
    stream.write(`${redact(line)}\n`)
  }
  return (level, event, message, fields) => {
    if (LOG_LEVELS.indexOf(level) < LOG_LEVELS.indexOf(options.level)) return
    if (stream.writableLength > MAX_BACKLOG_BYTES) {
      dropped++
      return
    }
    if (dropped > 0) write('warn', 'dropped', `Dropped ${dropped} log lines that were not being read.`, { dropped })
    dropped = 0
    write(level, event, message, fields)
  }
}
