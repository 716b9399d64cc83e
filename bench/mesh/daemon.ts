// A real `weightsync run`, on loopback or on a host in a namespace.
import { type ChildProcess, spawn } from 'node:child_process'
import { createHash } from 'node:crypto'
import { once } from 'node:events'
import { readFile } from 'node:fs/promises'
import { createInterface } from 'node:readline'
import { fileURLToPath } from 'node:url'
import { call, download, type Request } from '../../src/cli/client.js'
import { type NodeStatus, type Published, saveWeights, type Tensors } from '../../src/index.js'
import { digestOf, MODEL, until } from './common.js'

const MAIN = fileURLToPath(new URL('../../src/cli/main.js', import.meta.url))
export const LOOPBACK = ['--listen', '/ip4/127.0.0.1/tcp/0']

const running = new Set<ChildProcess>()
process.on('exit', () => {
  for (const child of running) child.kill('SIGKILL')
})

export class Daemon {
  /** The lines of its log. */
  readonly events: { event: string; [field: string]: unknown }[] = []
  readonly dir: string
  readonly #enter: string[]
  readonly #main: string
  #child: ChildProcess | undefined

  /** `enter` is that of the host to run on. */
  constructor(dir: string, enter: string[] = [], main = MAIN) {
    this.#main = main
    this.dir = dir
    this.#enter = enter
  }

  /** Resolves once it is ready. */
  async start(...flags: string[]): Promise<this> {
    const [command, ...args] = [
      ...this.#enter,
      process.execPath,
      this.#main,
      'run',
      '--dir',
      this.dir,
      '--json',
      ...flags,
    ]
    const child = spawn(command, args, { stdio: ['ignore', 'pipe', 'pipe'] })
    this.#child = child
    running.add(child)
    let said = ''
    child.stderr.on('data', (text) => {
      said += text
    })
    const lines = createInterface({ input: child.stdout })
    lines.on('line', (line) => this.events.push(JSON.parse(line)))
    const ended = once(child, 'close').then(([code]) => {
      running.delete(child)
      throw new Error(`The daemon in ${this.dir} exited with ${code}: ${said}`)
    })
    const [first] = await Promise.race([once(lines, 'line'), ended])
    if (JSON.parse(first).event !== 'ready') await ended
    return this
  }

  async stop(signal: NodeJS.Signals = 'SIGTERM'): Promise<void> {
    if (!this.#child || !running.has(this.#child)) return
    this.#child.kill(signal)
    await once(this.#child, 'close')
  }

  get pid(): number | undefined {
    return this.#child?.pid
  }

  /** A route of the control API, for the model of the benchmarks. */
  call<T>(method: string, route: string, request: Request = {}): Promise<T> {
    return call(this.#target, `${method} models/${MODEL}/${route}`, { ...request, slow: true })
  }

  status(): Promise<NodeStatus> {
    return call(this.#target, 'GET status')
  }

  async invite(role = 'reader'): Promise<string> {
    return (await call<{ ticket: string }>(this.#target, 'POST tickets', { json: { role } })).ticket
  }

  /** `query` is that of the control API's route. */
  async publish(tensors: Tensors, query: Request['query'] = {}): Promise<Published> {
    await saveWeights(`${this.dir}.safetensors`, tensors)
    const file = await readFile(`${this.dir}.safetensors`)
    const body = { length: file.length, chunks: [file] }
    return this.call('POST', 'versions', { query, body })
  }

  /** Of the weights that it serves: by default the live ones. */
  async digest(at?: string): Promise<string> {
    const file = await download(this.#target, `models/${MODEL}/weights`, { at }, async (body) =>
      Buffer.concat(await body.toArray()),
    )
    return createHash('sha256')
      .update(file.subarray(8 + Number(file.readBigUInt64LE())))
      .digest('hex')
  }

  get #target(): { dir: string; signal: AbortSignal } {
    return { dir: this.dir, signal: new AbortController().signal }
  }

  /** The codes of the problems that it has logged. */
  get problems(): string[] {
    return this.events.flatMap(({ event, code }) => (event === 'problem' ? String(code) : []))
  }
}

export function converged(daemons: Daemon[], { id }: { id: string }, seconds: number): Promise<void> {
  return until(`all ${daemons.length} daemons have ${id.slice(0, 8)}`, seconds, async () => {
    for (const daemon of daemons) if ((await daemon.status()).models[MODEL]?.id !== id) return false
    return true
  })
}

export async function allHold(daemons: Daemon[], tensors: Tensors): Promise<boolean> {
  for (const daemon of daemons) if ((await daemon.digest()) !== digestOf(tensors)) return false
  return true
}
