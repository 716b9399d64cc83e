// A long history under a disk budget of five model sizes, with an early version pinned.
// node dist/bench/retention.js [--versions 2000] [--mib 4]
import assert from 'node:assert/strict'
import { execFileSync } from 'node:child_process'
import { createHash } from 'node:crypto'
import { mkdtempSync, readdirSync, rmSync, statSync } from 'node:fs'
import { tmpdir } from 'node:os'
import { join } from 'node:path'
import { fileURLToPath } from 'node:url'
import { parseArgs } from 'node:util'
import { verifyFolder } from '../src/history/verify/verify-folder.js'
import { createNode, type Tensors } from '../src/index.js'

const PINNED = 7
const CHANGED_SHARE = 0.02
const STARTS = 5

const { values } = parseArgs({
  options: {
    versions: { type: 'string', default: '2000' },
    mib: { type: 'string', default: '4' },
    open: { type: 'string' },
  },
})
const modelBytes = Number(values.mib) * 2 ** 20
const maxDisk = 5 * modelBytes
const mib = (bytes: number): number => Number((bytes / 2 ** 20).toFixed(1))

function sha256Of(tensors: Tensors): string {
  const hash = createHash('sha256')
  for (const { data } of tensors.values()) hash.update(data)
  return hash.digest('hex')
}

/** Allocated blocks, as `du` counts them. A running node may remove a file meanwhile. */
function diskUse(dir: string): number {
  const paths = ['', ...readdirSync(dir, { recursive: true, encoding: 'utf8' })]
  return paths.reduce((sum, path) => sum + 512 * (statSync(join(dir, path), { throwIfNoEntry: false })?.blocks ?? 0), 0)
}

/** In a process of its own. The time is that of `createNode`, which returns with the head live. */
async function measureStart(dir: string): Promise<Record<string, number>> {
  const [started, cpu] = [performance.now(), process.cpuUsage()]
  const node = await createNode({ dir, maxDisk, listen: [] })
  const startMs = Math.round(performance.now() - started)
  const { user, system } = process.cpuUsage(cpu)
  assert(node.model('m').version)
  globalThis.gc?.()
  const { rss, heapUsed } = process.memoryUsage()
  await node.stop()
  return { startMs, startCpuMs: Math.round((user + system) / 1000), rssMiB: mib(rss), heapMiB: mib(heapUsed) }
}

function medianStart(dir: string): Record<string, number> {
  const command = ['--expose-gc', fileURLToPath(import.meta.url), '--open', dir, '--mib', values.mib]
  const runs: Record<string, number>[] = Array.from({ length: STARTS }, () =>
    JSON.parse(execFileSync(process.execPath, command, { encoding: 'utf8' })),
  )
  const median = (key: string): number => runs.map((run) => run[key]).sort((a, b) => a - b)[STARTS >> 1]
  return Object.fromEntries(Object.keys(runs[0]).map((key) => [key, median(key)]))
}

async function run(dir: string, versions: number): Promise<void> {
  let state = 1
  const random = (): number => {
    state = (Math.imul(state, 1664525) + 1013904223) >>> 0
    return state / 2 ** 32
  }
  const data = new Uint16Array(modelBytes / 2).map(() => 0x3800 + random() * 0x500)
  const tensors: Tensors = new Map([['weight', { dtype: 'BF16', shape: [data.length], data }]])
  let pinned = ''
  let peak = 0
  for (const until of [versions / 10, versions]) {
    const node = await createNode({ dir, maxDisk, listen: [] })
    const model = node.model('m')
    while ((model.version?.seq ?? 0) < until) {
      for (let left = data.length * CHANGED_SHARE; left > 0; left--)
        data[Math.floor(random() * data.length)] += random() < 0.5 ? 1 : -1
      const { seq } = await model.publish(tensors)
      if (seq === PINNED) pinned = await model.pin(seq, 'early').then(() => sha256Of(tensors))
      peak = Math.max(peak, diskUse(dir))
    }
    const retained = (await model.log({ limit: until })).filter((version) => version.retained).length
    assert.deepEqual(node.status().problems, [])
    await node.stop()
    const disk = { budgetMiB: mib(maxDisk), diskMiB: mib(diskUse(dir)), peakMiB: mib(peak) }
    console.log(JSON.stringify({ versions: until, retained, ...disk, ...medianStart(dir) }))
    assert(peak <= maxDisk, `The folder took ${peak} bytes, of a budget of ${maxDisk}.`)
  }

  const owner = await createNode({ dir, maxDisk })
  const lease = await owner.model('m').checkout(PINNED)
  assert.equal(sha256Of(lease.tensors), pinned)
  lease.release()
  const started = performance.now()
  const joiner = await createNode({ join: await owner.invite() })
  await joiner.model('m').waitFor(versions, { signal: AbortSignal.timeout(120_000) })
  const joinMs = Math.round(performance.now() - started)
  assert.equal(await joiner.model('m').read((view) => sha256Of(view.tensors)), sha256Of(tensors))
  await joiner.stop()
  await owner.stop()
  const { problems, counts } = await verifyFolder(dir, 'm')
  assert.deepEqual(problems, [])
  console.log(JSON.stringify({ joinMs, verified: counts }))
}

if (values.open) console.log(JSON.stringify(await measureStart(values.open)))
else {
  const dir = mkdtempSync(join(tmpdir(), 'weightsync-retention-'))
  await run(dir, Number(values.versions)).finally(() => rmSync(dir, { recursive: true, force: true }))
}
