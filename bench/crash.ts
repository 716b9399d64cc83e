// Kills a publisher, then a follower, with SIGKILL at seeded random moments, and checks what each restart finds.
// node dist/bench/crash.js [--kills 200] [--seed 1]
import assert from 'node:assert/strict'
import { fork } from 'node:child_process'
import { createHash } from 'node:crypto'
import { EventEmitter, once } from 'node:events'
import { mkdtempSync, readdirSync, rmSync, writeSync } from 'node:fs'
import { tmpdir } from 'node:os'
import { join } from 'node:path'
import { createInterface } from 'node:readline'
import type { Readable } from 'node:stream'
import { setTimeout as delay } from 'node:timers/promises'
import { fileURLToPath } from 'node:url'
import { parseArgs } from 'node:util'
import { hasCode } from '../src/errors.js'
import { verifyFolder } from '../src/history/verify/verify-folder.js'
import { createNode, type NodeOptions, type Tensors } from '../src/index.js'

const ELEMENTS = 128 * 1024
/** Tight enough that most publishes reclaim. */
const MAX_DISK = 6 * 4 * ELEMENTS
const PATIENCE_MS = 60_000

interface Opened {
  seq: number
  sha256: string | null
  address: string
  ticket: string | null
}
type Report = { opened: Opened } | { acked: number } | { resting: true }

function seeded(seed: number): () => number {
  let state = seed
  return () => {
    state = (Math.imul(state, 1664525) + 1013904223) >>> 0
    return state / 2 ** 32
  }
}

/** A function of `seq` alone. Every fourth is a dense change, so that snapshots come often. */
function weightsAt(seq: number): Tensors {
  const data = new Float32Array(ELEMENTS).map(seeded(seq >> 2))
  const random = seeded(seq)
  for (let count = ELEMENTS / 100; count > 0; count--) data[Math.floor(random() * ELEMENTS)] = random()
  return new Map([['weight', { dtype: 'F32', shape: [ELEMENTS], data }]])
}

function sha256Of(tensors: Tensors): string {
  const hash = createHash('sha256')
  for (const { data } of tensors.values()) hash.update(data)
  return hash.digest('hex')
}

async function runChild(options: NodeOptions): Promise<void> {
  // Written synchronously, so that the parent hears of every ack that came before the kill.
  const say = (report: Report): void => void writeSync(1, `${JSON.stringify(report)}\n`)
  process.on('disconnect', () => process.exit(1))
  const node = await createNode({ ...options, maxDisk: MAX_DISK })
  const model = node.model('m')
  model.addEventListener('version', ({ detail }) => say({ acked: detail.version.seq }))
  const live = model.version
    ? await model.read(({ tensors, version }) => ({ seq: version.seq, sha256: sha256Of(tensors) }))
    : { seq: 0, sha256: null }
  let publishing = false
  process.on('message', async (order) => {
    publishing = order === 'publish'
    if (!publishing) return
    while (publishing) await model.publish(weightsAt((model.version?.seq ?? 0) + 1))
    say({ resting: true })
  })
  say({ opened: { ...live, address: node.addresses[0], ticket: options.join ? null : await node.invite() } })
}

/** One data folder, and the process that is running on it. */
class Subject extends EventEmitter {
  acked = 0
  /** The time that the last version took, so that kills spread over a whole one on a machine of any speed. */
  #paceMs = 50
  readonly options: NodeOptions & { dir: string }
  #child: ReturnType<typeof fork> | undefined

  constructor(options: Subject['options']) {
    super()
    this.options = options
  }

  async next<T>(report: 'opened' | 'acked' | 'resting'): Promise<T> {
    return (await once(this, report, { signal: AbortSignal.timeout(PATIENCE_MS) }))[0]
  }

  async start(): Promise<Opened> {
    const before = this.acked
    const child = fork(fileURLToPath(import.meta.url), ['--child', JSON.stringify(this.options)], {
      stdio: ['ignore', 'pipe', 'inherit', 'ipc'],
    })
    this.#child = child
    createInterface(child.stdout as Readable).on('line', (line) => {
      const report: Report = JSON.parse(line)
      this.acked = Math.max(this.acked, 'acked' in report ? report.acked : 'opened' in report ? report.opened.seq : 0)
      for (const [name, value] of Object.entries(report)) this.emit(name, value)
    })
    const opened = await this.next<Opened>('opened')
    assert(opened.seq >= before, `It opened at version ${opened.seq}, but had acked ${before}.`)
    if (opened.seq > 0) assert.equal(opened.sha256, sha256Of(weightsAt(opened.seq)), `Version ${opened.seq} is torn.`)
    return opened
  }

  publish(): void {
    this.#child?.send('publish')
  }

  async rest(): Promise<void> {
    this.#child?.send('rest')
    await this.next('resting')
  }

  /** Lets a few versions pass, and kills at some point of the next. */
  async killAtRandom(random: () => number): Promise<void> {
    for (let left = Math.floor(random() * 4); left > 0; left--) {
      const started = performance.now()
      await this.next('acked')
      this.#paceMs = performance.now() - started
    }
    await delay(random() * this.#paceMs)
    await this.kill()
  }

  async kill(): Promise<void> {
    const child = this.#child
    this.#child = undefined
    if (child?.kill('SIGKILL')) await once(child, 'close')
  }

  /** Checks the folder as the kill left it, and says whether a file was half written. */
  async inspect(): Promise<boolean> {
    const found = await verifyFolder(this.options.dir, 'm').catch((error: unknown) => {
      if (!hasCode(error, 'not_found')) throw error
    })
    assert.deepEqual(found?.problems ?? [], [])
    assert((found?.version.seq ?? 0) >= this.acked, `The folder lacks version ${this.acked}, which was acked.`)
    return readdirSync(this.options.dir, { recursive: true }).some((path) => /\.tmp\d+$/.test(String(path)))
  }
}

async function run(kills: number, seed: number): Promise<object> {
  const root = mkdtempSync(join(tmpdir(), 'weightsync-crash-'))
  const publisher = new Subject({ dir: join(root, 'publisher') })
  const follower = new Subject({ dir: join(root, 'follower'), listen: [] })
  const random = seeded(seed)
  const counts = { publishing: 0, following: 0, midWrite: 0 }
  try {
    const first = await publisher.start()
    publisher.options.listen = [first.address.replace(/\/p2p\/.*/, '')]
    follower.options.join = first.ticket as string
    for (; counts.publishing < kills / 2; counts.publishing++) {
      publisher.publish()
      await publisher.killAtRandom(random)
      if (await publisher.inspect()) counts.midWrite++
      await publisher.start()
    }
    for (; counts.publishing + counts.following < kills; counts.following++) {
      await follower.start()
      publisher.publish()
      await follower.killAtRandom(random)
      await publisher.rest()
      if (await follower.inspect()) counts.midWrite++
    }
    await follower.start()
    while (follower.acked < publisher.acked) await follower.next('acked')
    await follower.kill()
    await follower.inspect()
    return { seed, ...counts, versions: publisher.acked }
  } finally {
    await Promise.all([publisher.kill(), follower.kill()])
    rmSync(root, { recursive: true, force: true })
  }
}

const { values } = parseArgs({
  options: {
    kills: { type: 'string', default: '200' },
    seed: { type: 'string', default: '1' },
    child: { type: 'string' },
  },
})
if (values.child) await runChild(JSON.parse(values.child))
else console.log(JSON.stringify(await run(Number(values.kills), Number(values.seed))))
