// node dist/bench/speed/on-disk.js large [GIB]: takes a model of 8 GiB through daemons that have 256 MiB for weights,
// and compares every result with the source. Needs Linux, and eight times the model's size of disk.
// node dist/bench/speed/on-disk.js steps [GIB]: times steps of a model of 1 GiB on disk and in memory, in turns.
// node dist/bench/speed/on-disk.js tensors [COUNT]: the daemons' memory for a model of 50,000 small tensors.
import { readFileSync, rmSync } from 'node:fs'
import { join } from 'node:path'
import { openCheckpoint } from '../../src/checkpoints/open.js'
import { download } from '../../src/cli/client.js'
import { ByteReader } from '../../src/daemon/control/byte-reader.js'
import { decodeWeights, encodeWeights } from '../../src/daemon/control/weights-body.js'
import { verifyFolder } from '../../src/history/verify/verify-folder.js'
import type { Published } from '../../src/index.js'
import { MODEL } from '../mesh/common.js'
import { Daemon, LOOPBACK } from '../mesh/daemon.js'
import { now } from './agent.js'
import { generated, requireEqual } from './generated.js'
import { withFolders } from './setup.js'

const MIB = 2 ** 20
const PARTS = {
  large: { run: large, size: 8 },
  steps: { run: steps, size: 1 },
  tensors: { run: tensors, size: 50_000 },
}
const part = PARTS[(process.argv[2] ?? 'large') as keyof typeof PARTS]
const size = Number(process.argv[3] ?? part.size)
const BYTES = size * 2 ** 30
const TIGHT = ['--max-memory', '256MiB']
/** It holds for a model of any size, but a node's tables grow with the number of tensors. */
const MOST_RESIDENT = part === PARTS.tensors && size > part.size ? Infinity : 500 * MIB
const WAIT = { waitFor: 1, timeout: 3_600_000 }

const counter = ({ pid }: Daemon, file: string, name: string): number =>
  Number(new RegExp(`${name}:\\s*(\\d+)`).exec(readFileSync(`/proc/${pid}/${file}`, 'utf8'))?.[1])

function publish(daemon: Daemon, step: number): Promise<Published> {
  const { layout, read } = generated(BYTES, step)
  return daemon.call('POST', 'versions', { query: { ...WAIT, step }, body: encodeWeights(layout.tensors, read, {}) })
}

async function timed(what: string, work: () => Promise<unknown>): Promise<void> {
  const began = now()
  await work()
  console.log(`${what}: ${((now() - began) / 1000).toFixed(1)} s`)
}

function requireServes({ dir }: Daemon, step: number): Promise<void> {
  return download({ dir, signal: new AbortController().signal }, `models/${MODEL}/weights`, {}, async (body) => {
    const { source } = await decodeWeights(new ByteReader(body), { length: undefined, spillDir: dir })
    await requireEqual('What a daemon serves', source, generated(BYTES, step))
  })
}

async function requireMirrors(mirror: string, step: number): Promise<void> {
  const checkpoint = await openCheckpoint(join(mirror, MODEL))
  await requireEqual('The mirror', checkpoint, generated(BYTES, step)).finally(() => checkpoint.close())
}

async function retire(name: string, daemon: Daemon): Promise<void> {
  const peak = 1024 * counter(daemon, 'status', 'VmHWM')
  const { held } = (await daemon.status()).models[MODEL]
  console.log(`The ${name} (${held}) peaked at ${Math.round(peak / MIB)} MiB, and had problems: [${daemon.problems}]`)
  if (peak > MOST_RESIDENT || daemon.problems.length > 0) process.exitCode = 1
  await daemon.stop()
}

async function large(newFolder: () => string): Promise<void> {
  const mirror = newFolder()
  const owner = await new Daemon(newFolder()).start(...LOOPBACK, ...TIGHT)
  const ticket = await owner.invite()
  const follower = await new Daemon(newFolder()).start(...LOOPBACK, ...TIGHT, '--join', ticket, '--mirror', mirror)
  for (const step of [0, 1, 2]) {
    await timed(`Version ${step + 1}, into the follower's mirror`, () => publish(owner, step))
    await requireMirrors(mirror, step)
  }
  await timed('A rollback to version 2', () => owner.call('POST', 'rollback', { json: { version: 2, ...WAIT } }))
  await requireMirrors(mirror, 1)
  await retire('follower', follower)
  for (const folder of [mirror, follower.dir]) rmSync(folder, { recursive: true })
  const joiner = await new Daemon(newFolder()).start(...LOOPBACK, ...TIGHT, '--join', ticket)
  await timed('A late joiner', () => joiner.call('GET', 'wait', { query: { version: 4 } }))
  await requireServes(joiner, 1)
  await retire('joiner', joiner)
  await retire('publisher', owner)
  await timed("verify, of the joiner's folder", async () => {
    const { ok, problems } = await verifyFolder(joiner.dir, MODEL, { maxMemory: 256 * MIB })
    if (!ok) throw new Error(JSON.stringify(problems))
  })
  console.log('Each mirror and the joiner equal the source.')
}

async function steps(newFolder: () => string): Promise<void> {
  const pairs = []
  for (const flags of [[], TIGHT]) {
    const owner = await new Daemon(newFolder()).start(...LOOPBACK, ...flags)
    const follower = await new Daemon(newFolder()).start(...LOOPBACK, ...flags, '--join', await owner.invite())
    await publish(owner, 0)
    pairs.push({ owner, follower, times: [] as number[], written: counter(follower, 'io', 'wchar') })
  }
  const count = 12
  for (let step = 1; step <= count; step++) {
    for (const { owner, times } of pairs) {
      const began = now()
      await publish(owner, step)
      times.push(now() - began)
    }
  }
  const means = []
  for (const { owner, follower, times, written } of pairs) {
    const share = (counter(follower, 'io', 'wchar') - written) / count / BYTES
    const { held } = (await follower.status()).models[MODEL]
    means.push(times.reduce((sum, ms) => sum + ms) / count)
    console.log(
      `${held}: ${times.map(Math.round).join(' ')} ms. A step writes ${(100 * share).toFixed(1)}% of the model.`,
    )
    await requireServes(follower, count)
    await Promise.all([owner.stop(), follower.stop()])
  }
  console.log(`On average, a step on disk takes ${(means[1] / means[0]).toFixed(2)} times as long.`)
  if (means[1] > 2 * means[0]) process.exitCode = 1
}

async function tensors(newFolder: () => string): Promise<void> {
  const specs = Array.from({ length: size }, (_, at) => ({
    name: `model.layers.${at >> 10}.mlp.experts.${at & 1023}.up_proj.weight`,
    dtype: 'F32' as const,
    shape: [8, 8],
  }))
  const owner = await new Daemon(newFolder()).start(...LOOPBACK)
  const follower = await new Daemon(newFolder()).start(...LOOPBACK, '--join', await owner.invite())
  for (const step of [0, 1, 2, 3]) {
    const body = encodeWeights(specs, async (_name, _offset, length) => new Uint8Array(length).fill(step, 0, 1), {})
    await timed(`Version ${step + 1}`, () => owner.call('POST', 'versions', { query: WAIT, body }))
  }
  await retire('follower', follower)
  await retire('publisher', owner)
}

await withFolders(part.run)
