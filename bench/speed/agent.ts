// The benchmark drives each process by lines of JSON: `{ op, ...arguments }` in, one reply out.
import { type ChildProcess, spawn } from 'node:child_process'
import { once } from 'node:events'
import { createInterface } from 'node:readline'
import { fileURLToPath } from 'node:url'

const REPLY_MS = 1_200_000
const running = new Set<ChildProcess>()

/** Milliseconds on the monotonic clock, which all processes of a machine share. */
export const now = (): number => Number(process.hrtime.bigint()) / 1e6

/** The command that runs a compiled script of this folder. */
export const script = (name: string): string[] => [process.execPath, fileURLToPath(new URL(name, import.meta.url))]

/** Peers start children of their own, so the whole group goes. */
function kill(child: ChildProcess): void {
  try {
    if (running.delete(child) && child.pid) process.kill(-child.pid, 'SIGKILL')
  } catch {
    // The group has ended by itself.
  }
}

process.on('exit', () => running.forEach(kill))
for (const signal of ['SIGINT', 'SIGTERM']) process.on(signal, () => process.exit(1))

export class Agent {
  readonly #child: ChildProcess
  readonly #lines: AsyncIterator<string>
  #log = ''

  constructor([command, ...rest]: string[]) {
    const child = spawn(command, rest, { detached: true })
    running.add(child)
    this.#child = child
    this.#lines = createInterface(child.stdout)[Symbol.asyncIterator]()
    const note = (text: unknown): void => {
      this.#log = `${this.#log}${text}`.slice(-3000)
    }
    child.stderr.on('data', note)
    child.stdin.on('error', note)
    child.on('error', note)
  }

  get pid(): number | undefined {
    return this.#child.pid
  }

  call<T = void>(op: string, parameters: object = {}): Promise<T> {
    this.#child.stdin?.write(`${JSON.stringify({ op, ...parameters })}\n`)
    return this.next()
  }

  /** The next line that it prints. */
  async next<T>(): Promise<T> {
    const timer = setTimeout(() => kill(this.#child), REPLY_MS)
    const { done, value } = await this.#lines.next().finally(() => clearTimeout(timer))
    if (done) throw new Error(`${this.#child.spawnargs.join(' ')} gave no reply.\n${this.#log}`)
    return JSON.parse(value)
  }

  async stop(): Promise<void> {
    const child = this.#child
    const exited = child.pid && child.exitCode === null && child.signalCode === null && once(child, 'exit')
    kill(child)
    await exited
  }
}

/** Runs `work` with these processes, and ends them however it goes. */
export async function withAgents<T>(commands: string[][], work: (...agents: Agent[]) => Promise<T>): Promise<T> {
  const agents = commands.map((command) => new Agent(command))
  try {
    return await work(...agents)
  } finally {
    await Promise.all(agents.map((agent) => agent.stop()))
  }
}

/** The other end of `Agent`. A failure ends the process. */
export async function serve(ops: Record<string, (parameters: never) => unknown>): Promise<void> {
  for await (const line of createInterface(process.stdin)) {
    const request = JSON.parse(line)
    console.log(JSON.stringify((await ops[request.op](request as never)) ?? null))
  }
  process.exit()
}
