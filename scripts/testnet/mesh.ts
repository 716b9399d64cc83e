import { setMaxListeners } from 'node:events'
import { mkdirSync, mkdtempSync, rmSync } from 'node:fs'
import { tmpdir } from 'node:os'
import { join } from 'node:path'
import { absolutePath, type Context } from '../../src/cli/context.js'
import type { Role } from '../../src/node/api.js'
import { Daemon } from './daemon.js'

/** Daemons in a new folder. Whoever makes a mesh must close it. */
export class Mesh {
  readonly folder: string
  readonly daemons: Daemon[]
  /** Aborts when the user interrupts, a daemon crashes, or the mesh closes. */
  readonly signal: AbortSignal
  /** Whether the folder outlives the mesh. */
  keepFolder: boolean
  readonly #ending = new AbortController()
  readonly #roles: Role[]

  /** `roles` are those of the nodes after the first, which is the owner. A folder made in `parent` is kept. */
  constructor(context: Context, roles: Role[], parent?: string) {
    const root = parent === undefined ? tmpdir() : absolutePath(parent)
    mkdirSync(root, { recursive: true })
    this.folder = mkdtempSync(join(root, 'weightsync-testnet-'))
    this.keepFolder = parent !== undefined
    this.#roles = roles
    this.signal = AbortSignal.any([context.signal, this.#ending.signal])
    setMaxListeners(0, this.signal)
    this.daemons = Array.from({ length: roles.length + 1 }, (_, at) => {
      const name = `node-${at + 1}`
      const daemon = new Daemon(name, { out: context.out, dir: join(this.folder, name), signal: this.signal })
      return daemon.on('crash', (error) => this.#ending.abort(error))
    })
    process.on('exit', this.#abandon)
  }

  /** `onReady` takes a node's index, and is awaited for the owner before the others start. */
  async start(onReady?: (node: number) => Promise<void>): Promise<void> {
    const [owner, ...others] = this.daemons
    await owner.start()
    await onReady?.(0)
    await Promise.all(
      others.map(async (daemon, at) => {
        const { ticket } = await owner.call<{ ticket: string }>('POST tickets', { json: { role: this.#roles[at] } })
        await daemon.start(ticket)
        await onReady?.(at + 1)
      }),
    )
  }

  async close(): Promise<void> {
    this.#ending.abort()
    await Promise.all(this.daemons.map((daemon) => daemon.kill()))
    process.off('exit', this.#abandon)
    this.#abandon()
  }

  /** Synchronous, for a process that is made to exit before `close` has finished. */
  readonly #abandon = (): void => {
    for (const daemon of this.daemons) void daemon.kill()
    if (!this.keepFolder) rmSync(this.folder, { recursive: true, force: true, maxRetries: 3 })
  }
}
