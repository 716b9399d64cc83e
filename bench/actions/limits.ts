// The least that this machine needs for each kind of work, with plain tools.
import { execFileSync } from 'node:child_process'
import { createHash } from 'node:crypto'
import { once } from 'node:events'
import { closeSync, openSync, readSync, rmSync, writeFileSync } from 'node:fs'
import { open } from 'node:fs/promises'
import { connect } from 'node:net'
import { join } from 'node:path'
import { now } from '../speed/agent.js'
import { median } from '../speed/results.js'
import type { Stage } from '../speed/stage.js'
import { startBarePair } from '../speed/sync.js'
import type { Model } from './model.js'
import { timeCommand } from './time-command.js'

export interface Limit {
  ms: number
  what: string
}

const NAMES = {
  start: 'a process start',
  call: 'a local call',
  trip: 'a round trip',
  sync: 'a synced 4 KiB',
  copy: 'a copy',
  compare: 'a comparison',
  read: 'a read',
  hash: 'a SHA-256',
  write: 'a synced copy',
  transfer: 'a transfer',
}
type Probe = keyof typeof NAMES
/** Terms follow each other, and so add up. Those in a list can overlap, so only the slowest counts. */
export type Term = Probe | Probe[]

/** The median of as many times as can be taken in a second, up to 25. */
async function repeated(time: () => Promise<{ ms: number }>, after = (): void => {}): Promise<number> {
  const times: number[] = []
  for (const first = now(); times.length < 25 && now() - first < 1000; after()) times.push((await time()).ms)
  return median(times)
}

const clocked = (work: () => unknown) => async (): Promise<{ ms: number }> => {
  const began = now()
  await work()
  return { ms: now() - began }
}

const timed = (work: () => unknown): Promise<number> => repeated(clocked(work))

/** The disk takes the first parts while the later ones are written. */
async function writeWhileSyncing(path: string, bytes: Buffer): Promise<void> {
  const file = await open(path, 'w')
  let syncing: Promise<void> | undefined
  for (let at = 0; at < bytes.length; at += 2 ** 23) {
    await file.writeFile(bytes.subarray(at, at + 2 ** 23))
    syncing ??= file.datasync().then(() => {
      syncing = undefined
    })
  }
  await Promise.all([syncing, file.sync()])
  await file.close()
}

/** Each is measured once for a model, when a row first needs it. */
export class Limits {
  readonly #model: Model
  readonly #found: Partial<Record<Probe, number>> = {}

  constructor(model: Model) {
    this.#model = model
  }

  async of(terms: Term[], stage: Stage): Promise<Limit> {
    const chosen: Limit[] = []
    for (const term of terms) {
      const limits: Limit[] = []
      for (const probe of [term].flat()) {
        if (!this.#found[probe]) await stage.ready()
        this.#found[probe] ??= await this.#measure(probe, stage)
        limits.push({ ms: this.#found[probe], what: NAMES[probe] })
      }
      chosen.push(limits.reduce((a, b) => (a.ms > b.ms ? a : b)))
    }
    return { ms: chosen.reduce((sum, { ms }) => sum + ms, 0), what: chosen.map(({ what }) => what).join(' + ') }
  }

  async #measure(probe: Probe, stage: Stage): Promise<number> {
    const { bytes, file } = this.#model
    const path = join(stage.newFolder(), 'probe')
    const written = (time: () => Promise<{ ms: number }>): Promise<number> =>
      repeated(time, () => {
        rmSync(path)
        execFileSync('sync', ['-f', join(path, '..')])
      })
    switch (probe) {
      case 'start':
        return repeated(() => timeCommand(process.execPath, '-e', '0'))
      case 'hash':
        return timed(() => createHash('sha256').update(bytes).digest())
      case 'copy':
      case 'compare': {
        const other = Buffer.from(bytes)
        return timed(() => (probe === 'copy' ? bytes.copy(other) : bytes.equals(other)))
      }
      case 'read': {
        const chunk = Buffer.alloc(2 ** 20)
        return timed(() => {
          const descriptor = openSync(file, 'r')
          while (readSync(descriptor, chunk) > 0);
          closeSync(descriptor)
        })
      }
      case 'sync':
        return written(clocked(() => writeFileSync(path, bytes.subarray(0, 4096), { flush: true })))
      case 'write': {
        const direct = [`if=${file}`, `of=${path}`, 'bs=16M', 'oflag=direct', 'conv=fsync', 'status=none']
        return Math.min(
          await written(clocked(() => writeFileSync(path, bytes, { flush: true }))),
          await written(clocked(() => writeWhileSyncing(path, bytes))),
          await written(() => timeCommand('dd', ...direct)),
        )
      }
      default:
        return this.#between(probe, stage, path)
    }
  }

  /** Those that need another process. */
  async #between(probe: 'call' | 'trip' | 'transfer', stage: Stage, path: string): Promise<number> {
    const { agents, address } = await startBarePair(stage, '.')
    const [near, far] = agents
    try {
      if (probe === 'trip') return median(await near.call('echo', { address, count: 200 }))
      if (probe === 'transfer') return await near.call('transfer', { address, bytes: this.#model.bytes.length })
      await far.call('answer', { path })
      return await timed(() => once(connect(path).end('?'), 'data'))
    } finally {
      await stage.stop(...agents)
    }
  }
}
