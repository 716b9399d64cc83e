// Runs the built CLI as real processes, on loopback. What a test starts is cleaned up when that test ends.
import { spawn } from 'node:child_process'
import { EventEmitter, once } from 'node:events'
import { mkdtempSync, rmSync } from 'node:fs'
import { tmpdir } from 'node:os'
import { join } from 'node:path'
import { createInterface } from 'node:readline'
import { fileURLToPath } from 'node:url'
import { onTestFinished } from 'vitest'
import { openCheckpoint } from '../../src/checkpoints/open.js'
import { writeCheckpoint } from '../../src/checkpoints/write.js'
import { readTensors, sourceOfTensors } from '../../src/weights/tensors/tensors.js'

export const MAIN = fileURLToPath(new URL('../../dist/src/cli/main.js', import.meta.url))
export const FIXTURES = fileURLToPath(new URL('../fixtures', import.meta.url))
export const LOOPBACK = ['--listen', '/ip4/127.0.0.1/tcp/0']

export function scratch() {
  const dir = mkdtempSync(join(tmpdir(), 'ws-'))
  onTestFinished(() => rmSync(dir, { recursive: true, force: true, maxRetries: 5 }))
  return dir
}

/** `lines` holds stdout, parsed where it is JSON. No variable of the developer's own reaches the process. */
export function spawnCli(args: string[], env = {}) {
  const inherited = Object.entries(process.env).filter(([name]) => !name.startsWith('WEIGHTSYNC_'))
  const child = spawn(process.execPath, [MAIN, ...args], {
    env: { ...Object.fromEntries(inherited), WEIGHTSYNC_DIR: join(tmpdir(), 'ws-no-such-folder'), ...env },
    stdio: ['ignore', 'pipe', 'pipe'],
  })
  const changes = new EventEmitter()
  const state = { lines: [], stdout: '', stderr: '', code: undefined }
  createInterface({ input: child.stdout }).on('line', (line) => {
    state.stdout += `${line}\n`
    state.lines.push(line.startsWith('{') ? JSON.parse(line) : line)
    changes.emit('change')
  })
  child.stderr.setEncoding('utf8').on('data', (text) => {
    state.stderr += text
    changes.emit('change')
  })
  const ended = once(child, 'close').then(([code]) => {
    state.code = code
    changes.emit('change')
    return { ...state, json: state.lines[0] }
  })
  const stop = (signal: NodeJS.Signals = 'SIGTERM') => {
    child.kill(signal)
    return ended
  }
  onTestFinished(async () => void (await stop()))

  async function until(find) {
    while (!find()) {
      if (state.code !== undefined) throw new Error(`It exited with ${state.code}:\n${state.stdout}${state.stderr}`)
      await once(changes, 'change')
    }
    return find()
  }
  return {
    state,
    ended,
    stop,
    child,
    /** The first line, past or future, that has these fields. */
    line: (fields) => until(() => state.lines.find((line) => Object.entries(fields).every(([k, v]) => line[k] === v))),
    said: (pattern: RegExp) => until(() => pattern.test(state.stderr)),
  }
}

export const cli = (...args: string[]) => spawnCli(args).ended

/** Resolves once it is ready. Give `flags: []` to start a folder again with what it remembers. */
export async function startDaemon({ dir = join(scratch(), 'data'), flags = LOOPBACK, env = {} } = {}) {
  const running = spawnCli(['run', '--dir', dir, '--json', ...flags], env)
  const ready = await running.line({ event: 'ready' })
  const run = (...args: string[]) => cli(...args, '--dir', dir)
  /** The JSON of a command that must succeed. */
  async function json(...args: string[]) {
    const result = await run(...args, '--json')
    if (result.code !== 0) throw new Error(`${args[0]} exited with ${result.code}: ${result.stderr}`)
    return result.json
  }
  return { ...running, dir, ready, run, json }
}

export async function joinDaemon(owner, { role = 'reader', flags = [], env = {} } = {}) {
  const { ticket } = await owner.json('invite', '--role', role)
  return startDaemon({ flags: [...LOOPBACK, '--join', ticket, ...flags], env })
}

/** Two F32 tensors, of which `step` changes one element each. */
export function smallModel(step = 0) {
  const weight = Float32Array.from({ length: 1024 }, (_, at) => Math.sin(at))
  weight[3] = step
  return new Map([
    ['layer.weight', { dtype: 'F32' as const, shape: [32, 32], data: weight }],
    ['layer.bias', { dtype: 'F32' as const, shape: [2], data: Float32Array.of(0.5, step) }],
  ])
}

export async function saveModel(path: string, tensors, options = {}) {
  await writeCheckpoint(path, sourceOfTensors(tensors), options)
  return path
}

export async function loadModel(path: string) {
  const checkpoint = await openCheckpoint(path)
  return readTensors(checkpoint).finally(() => checkpoint.close())
}
