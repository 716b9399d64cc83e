// Node programs as real processes. What a check starts is cleaned up when that check ends.
import { spawn } from 'node:child_process'
import { EventEmitter, once } from 'node:events'
import { mkdtempSync, rmSync } from 'node:fs'
import { tmpdir } from 'node:os'
import { join } from 'node:path'
import { createInterface } from 'node:readline'
import { onTestFinished } from 'vitest'

export function scratch() {
  const dir = mkdtempSync(join(tmpdir(), 'ws-release-'))
  onTestFinished(() => rmSync(dir, { recursive: true, force: true, maxRetries: 5 }))
  return dir
}

/** `lines` holds stdout, parsed where it is JSON. No variable of the developer's own reaches the process. */
export function spawnNode(args, env = {}) {
  const inherited = Object.entries(process.env).filter(([name]) => !name.startsWith('WEIGHTSYNC_'))
  const child = spawn(process.execPath, args, {
    env: { ...Object.fromEntries(inherited), ...env },
    stdio: ['ignore', 'pipe', 'pipe'],
  })
  const changes = new EventEmitter()
  const lines = []
  let output = ''
  let result
  createInterface({ input: child.stdout }).on('line', (line) => {
    output += `${line}\n`
    lines.push(line.startsWith('{') ? JSON.parse(line) : line)
    changes.emit('change')
  })
  child.stderr.setEncoding('utf8').on('data', (text) => {
    output += text
  })
  const ended = once(child, 'close').then(([code]) => {
    result = { code, lines, output }
    changes.emit('change')
    return result
  })
  onTestFinished(async () => {
    child.kill('SIGKILL')
    await ended
  })
  return {
    lines,
    ended,
    stop() {
      child.kill('SIGTERM')
      return ended
    },
    /** The first line, past or future, that passes the test. */
    async line(passes) {
      while (!lines.some(passes)) {
        if (result) throw new Error(`${args[0]} exited with ${result.code}:\n${output}`)
        await once(changes, 'change')
      }
      return lines.find(passes)
    },
  }
}

/** The lines of a program that must succeed. */
export async function runNode(args) {
  const { code, lines, output } = await spawnNode(args).ended
  if (code !== 0) throw new Error(`${args.join(' ')} exited with ${code}:\n${output}`)
  return lines
}
