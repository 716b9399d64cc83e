import { existsSync } from 'node:fs'
import { open, readdir, truncate, unlink } from 'node:fs/promises'
import { join } from 'node:path'
import { setTimeout as sleep } from 'node:timers/promises'
import { loadSettings } from '../../../src/daemon/setup/settings.js'
import { toWeightSyncError } from '../../../src/errors.js'
import { verifyFolder } from '../../../src/history/verify/verify-folder.js'
import { MODEL } from '../daemon.js'
import type { Mesh } from '../mesh.js'
import type { Random } from '../random.js'
import type { History } from './history.js'
import type { Links } from './links.js'
import { type LinkFault, NODES, type NodeFault, type Schedule } from './schedule.js'

/** Flips a bit, cuts the file short, or deletes it. */
async function spoil(path: string, random: Random): Promise<void> {
  const way = random.below(4)
  if (way === 0) return unlink(path)
  const file = await open(path, 'r+')
  try {
    const position = random.below((await file.stat()).size)
    if (way === 1) return await truncate(path, position)
    const { buffer } = await file.read(Buffer.alloc(1), 0, 1, position)
    await file.write(Uint8Array.of(buffer[0] ^ 1), 0, 1, position)
  } finally {
    await file.close()
  }
}

/** Carries out a schedule of faults, and undoes each one but the damage, which is for the nodes to mend. */
export class Nemesis {
  readonly #mesh: Mesh
  readonly #links: Links
  readonly #history: History
  readonly #random: Random
  /** Kills and pauses of one node take turns. */
  readonly #turns = NODES.map(() => Promise.resolve())

  constructor(mesh: Mesh, links: Links, history: History, random: Random) {
    this.#mesh = mesh
    this.#links = links
    this.#history = history
    this.#random = random
  }

  /** Resolves once every fault has ended and every node is up. */
  async run({ faults, fragile, duration }: Schedule): Promise<void> {
    const began = performance.now()
    const until = (ms: number): Promise<void> =>
      sleep(Math.max(0, began + ms - performance.now()), undefined, { signal: this.#mesh.signal })
    const strikeNode = async (fault: NodeFault): Promise<void> => {
      const { node } = fault
      const end = (): Promise<void> => until(fault.at + fault.lasts)
      await until(fault.at)
      this.#turns[node] = this.#turns[node].then(async () => {
        this.#history.add({ type: 'fault', fault })
        if (fault.kind === 'damage') await this.#damage(node, fragile)
        if (fault.kind === 'pause') return this.#pause(node, end)
        if (fault.kind === 'damage' && !fault.kill) return
        await this.kill(node)
        await end()
        await this.#mesh.daemons[node].start()
        await this.connect(node)
      })
      return this.#turns[node]
    }
    const nodesUp = Promise.all([
      until(duration),
      ...faults.flatMap((fault) => ('node' in fault ? strikeNode(fault) : [])),
    ])
    // Links that are impaired at the end stay so through the last restarts, so that no later publish helps the healing.
    const strikeLink = async (fault: LinkFault): Promise<void> => {
      await until(fault.at)
      this.#history.add({ type: 'fault', fault })
      const end = fault.at + fault.lasts
      await (end < duration ? until(end) : nodesUp).finally(this.#links.impair(fault.side, fault.other, fault.how))
    }
    await Promise.all([nodesUp, ...faults.flatMap((fault) => ('how' in fault ? strikeLink(fault) : []))])
  }

  /** Lets the node's proxy reach it. */
  async connect(node: number): Promise<void> {
    const { port } = await loadSettings(this.#mesh.daemons[node].context.dir)
    this.#links.route(node, Number(port))
    this.#history.add({ type: 'started', node })
  }

  /** Reads the folder while nothing runs on it, since a restarted node would soon fetch again what it had lost. */
  async kill(node: number): Promise<void> {
    const daemon = this.#mesh.daemons[node]
    this.#history.add({ type: 'killing', node })
    this.#links.route(node)
    await daemon.kill()
    const found = await verifyFolder(daemon.context.dir, MODEL, { signal: this.#mesh.signal }).catch((error) => ({
      version: null,
      problems: [toWeightSyncError(error)],
    }))
    const problems = found.problems.map(({ message }) => message)
    this.#history.add({ type: 'stored', node, version: found.version, problems })
  }

  #pause(node: number, end: () => Promise<void>): Promise<void> {
    const daemon = this.#mesh.daemons[node]
    daemon.signal('SIGSTOP')
    return end().finally(() => daemon.signal('SIGCONT'))
  }

  /** Spoils about half of the pieces, but never one that no sound node has: nothing could bring that back. */
  async #damage(node: number, fragile: number[]): Promise<void> {
    const folders = this.#mesh.daemons.map(({ context }) => join(context.dir, 'pieces'))
    const sound = folders.filter((_, other) => !fragile.includes(other))
    const shared = (await readdir(folders[node])).filter(
      (name) => /^[0-9a-f]{64}$/.test(name) && sound.some((folder) => existsSync(join(folder, name))),
    )
    const pieces = this.#random.shuffled(shared).slice(0, Math.ceil(shared.length / 2))
    if (pieces.length > 0) this.#history.add({ type: 'damaged', node, pieces })
    for (const piece of pieces) {
      await spoil(join(folders[node], piece), this.#random).catch((error: NodeJS.ErrnoException) => {
        if (error.code !== 'ENOENT') throw error
      })
    }
  }
}
