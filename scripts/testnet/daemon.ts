import { type ChildProcess, spawn } from 'node:child_process'
import { EventEmitter, once } from 'node:events'
import { appendFileSync } from 'node:fs'
import { createInterface } from 'node:readline'
import { fileURLToPath } from 'node:url'
import { isRecord, parseJson } from '../../src/checkpoints/json-text.js'
import { call, modelPath, type Request } from '../../src/cli/client.js'
import type { Context } from '../../src/cli/context.js'
import { type BodyFacts, encodeWeights } from '../../src/daemon/control/weights-body.js'
import { WeightSyncError } from '../../src/errors.js'
import type { Ack } from '../../src/framing/ack.js'
import type { Contribution, Published, Version, VersionRef } from '../../src/node/api.js'
import type { TensorSource } from '../../src/weights/tensors/source.js'

export const MODEL = 'demo'
export const CLI = fileURLToPath(new URL('../../src/cli/main.js', import.meta.url))

const LIFELINE = new URL('./lifeline.js', import.meta.url).href
/** A machine that starts many daemons at once can need more than the default. */
const JOIN_TIMEOUT = '5m'

/** The fields of a daemon's `version` log line. */
export interface Applied extends Pick<Version, 'seq' | 'id' | 'author' | 'checksum' | 'time'> {
  step?: number
  fetchedBytes: number
}

interface DaemonEvents {
  version: [Applied]
  problem: [{ code: string; message: string }]
  /** It became ready, or ended. */
  state: []
  /** It ended without being told to. */
  crash: [WeightSyncError]
}

/** One `weightsync run` on loopback, through all its restarts, and the calls to its control API. */
export class Daemon extends EventEmitter<DaemonEvents> {
  readonly name: string
  readonly context: Context
  peer = ''
  address = ''
  state: 'down' | 'starting' | 'up' = 'down'
  /** Modules to load before the daemon's own, and further flags of `run`. */
  extras: { imports: string[]; flags: string[] } = { imports: [], flags: [] }
  #running: { child: ChildProcess; closed: Promise<void>; dismissed: boolean } | undefined

  /** `context.dir` is its data folder, and its log is kept beside that. */
  constructor(name: string, context: Context) {
    super()
    this.name = name
    this.context = context
  }

  get pid(): number | undefined {
    return this.#running?.child.pid
  }

  /** Resolves once it has joined and can be used. */
  async start(ticket?: string): Promise<void> {
    const { dir, signal } = this.context
    signal.throwIfAborted()
    const imports = [LIFELINE, ...this.extras.imports].flatMap((url) => ['--import', url])
    const flags = ['--dir', dir, '--json', '--listen', '/ip4/127.0.0.1/tcp/0', ...this.extras.flags]
    // The user's own settings could make it listen elsewhere, or join a real mesh.
    const inherited = Object.entries(process.env).filter(([name]) => !name.startsWith('WEIGHTSYNC_'))
    const env = {
      ...Object.fromEntries(inherited),
      ...(ticket && { WEIGHTSYNC_JOIN: ticket, WEIGHTSYNC_JOIN_TIMEOUT: JOIN_TIMEOUT }),
    }
    const child = spawn(process.execPath, [...imports, CLI, 'run', ...flags], { env })
    let lastWords = ''
    child.on('error', ({ message }) => (lastWords = message))
    for (const input of [child.stdout, child.stderr]) {
      createInterface({ input }).on('line', (line) => {
        lastWords = line
        this.#hear(line)
      })
    }
    const closed = new Promise<void>((resolve) => {
      child.on('close', (code, cause) => {
        this.#running = undefined
        const message = `${this.name} ended by itself (${cause ?? `exit code ${code}`}). It last said: ${lastWords}`
        if (!running.dismissed) this.emit('crash', new WeightSyncError('no_daemon', message))
        this.#enter('down')
        resolve()
      })
    })
    const running = { child, closed, dismissed: false }
    this.#running = running
    this.#enter('starting')
    await once(this, 'state', { signal })
    if (this.state !== 'up') throw new WeightSyncError('no_daemon', `${this.name} did not start: ${lastWords}`)
  }

  /** Resolves once the process is gone, and all that it logged has been heard. */
  async kill(): Promise<void> {
    const running = this.#running
    if (!running) return
    running.dismissed = true
    running.child.kill('SIGKILL')
    await running.closed
  }

  signal(name: 'SIGSTOP' | 'SIGCONT'): void {
    this.#running?.child.kill(name)
  }

  call<T>(route: string, request?: Request): Promise<T> {
    return call<T>(this.context, route, request)
  }

  publish(source: TensorSource, facts: BodyFacts, query?: Request['query']): Promise<Published> {
    return this.#upload('versions', source, facts, query)
  }

  contribute(source: TensorSource, query: Request['query']): Promise<Contribution> {
    return this.#upload('contributions', source, {}, query)
  }

  push(to: Daemon, payload: Uint8Array): Promise<Ack> {
    const body = { length: payload.length, chunks: [payload] }
    return this.call('POST push', { query: { address: to.address }, body, slow: true })
  }

  waitFor({ id }: VersionRef, timeout: number): Promise<Version> {
    return this.call(`GET ${modelPath(MODEL, 'wait')}`, { query: { version: id, timeout }, slow: true })
  }

  #upload<T>(route: string, source: TensorSource, facts: BodyFacts, query: Request['query']): Promise<T> {
    const body = encodeWeights(source.layout.tensors, (...range) => source.read(...range), facts)
    return this.call(`POST ${modelPath(MODEL, route)}`, { query, body, slow: true })
  }

  #enter(state: Daemon['state']): void {
    this.state = state
    this.emit('state')
  }

  #hear(text: string): void {
    try {
      appendFileSync(`${this.context.dir}.log`, `${text}\n`)
    } catch {
      // On a full disk, the daemon's own error says more than this one would.
    }
    const line = parseJson(text)
    if (!isRecord(line)) return
    if (line.event === 'version' && line.model === MODEL) this.emit('version', line as unknown as Applied)
    if (line.event === 'problem') this.emit('problem', { code: String(line.code), message: String(line.message) })
    if (line.event !== 'ready') return
    this.peer = String(line.peer)
    this.address = (line.addresses as string[])[0]
    this.#enter('up')
  }
}
