// node dist/bench/speed/large-sync.js: syncs a 5 GiB checkpoint with a tensor of 2.5 GiB between two daemons, then a
// small change to it, and compares the follower's export with the file. Needs Linux, 12 GB of memory and 22 GB of disk.
import { execFile } from 'node:child_process'
import { createHash } from 'node:crypto'
import { closeSync, createReadStream, mkdirSync, openSync, readFileSync, statSync, writeSync } from 'node:fs'
import { join } from 'node:path'
import { promisify } from 'node:util'
import { type Agent, now, script, withAgents } from './agent.js'
import { SCRATCH } from './setup.js'

const GIB = 2 ** 30
const SIZES = [2.5, 0.5, 0.5, 0.5, 0.5, 0.5].map((size) => size * GIB)
const TOTAL = 5 * GIB
const [NODE, CLI] = script('../../src/cli/main.js')
const [file, exported, first, second] = ['in.safetensors', 'out.safetensors', 'a', 'b'].map((name) =>
  join(SCRATCH, name),
)

/** Counting makes every word differ, so a byte from the wrong place is seen. */
function writeCheckpoint(): void {
  let end = 0
  const entries = SIZES.map((size, index) => {
    end += size
    return [`part${index}`, { dtype: 'I32', shape: [size / 4], data_offsets: [end - size, end] }]
  })
  const header = Buffer.from(JSON.stringify(Object.fromEntries(entries)).padEnd(1016))
  const descriptor = openSync(file, 'w')
  writeSync(descriptor, BigUint64Array.of(BigInt(header.length)))
  writeSync(descriptor, header)
  const words = new Int32Array(2 ** 22)
  for (let word = 0; word < TOTAL / 4; word += words.length) {
    for (let at = 0; at < words.length; at++) words[at] = word + at
    writeSync(descriptor, words)
  }
  closeSync(descriptor)
}

/** One word in each 64 MiB, so some lie past 2 GiB within their tensor. */
function changeCheckpoint(): void {
  const descriptor = openSync(file, 'r+')
  for (let at = 4096; at < TOTAL; at += 2 ** 26) writeSync(descriptor, Int32Array.of(-at), 0, 4, at)
  closeSync(descriptor)
}

async function hashOfData(path: string): Promise<string> {
  const hash = createHash('sha256')
  const start = statSync(path).size - TOTAL
  for await (const chunk of createReadStream(path, { start, highWaterMark: 2 ** 22 })) hash.update(chunk)
  return hash.digest('hex')
}

async function cli(dir: string, ...rest: string[]): Promise<string> {
  return (await promisify(execFile)(NODE, [CLI, ...rest, '--dir', dir])).stdout.trim()
}

function withDaemon(dir: string, flags: string[], work: (daemon: Agent) => Promise<void>): Promise<void> {
  const command = [NODE, CLI, 'run', '--dir', dir, '--listen', '127.0.0.1:0', '--json', ...flags]
  return withAgents([command], async (daemon) => {
    await daemon.next()
    await work(daemon)
    const peak = Number(/VmHWM:\s*(\d+)/.exec(readFileSync(`/proc/${daemon.pid}/status`, 'utf8'))?.[1])
    console.log(`The ${dir === first ? 'publisher' : 'follower'} peaked at ${(peak / 2 ** 20).toFixed(2)} GiB`)
  })
}

async function publish(what: string): Promise<void> {
  const started = now()
  const { bytes, acks } = JSON.parse(await cli(first, 'publish', 'large', file, '--wait', '--timeout', '30m', '--json'))
  if (acks.length !== 1 || !acks[0].applied) throw new Error(`The follower did not apply ${what}.`)
  console.log(`${what}: ${bytes} bytes, applied after ${((now() - started) / 1000).toFixed(1)} s`)
}

mkdirSync(SCRATCH, { recursive: true })
writeCheckpoint()
await withDaemon(first, [], async () =>
  withDaemon(second, ['--join', await cli(first, 'invite')], async () => {
    await publish('the first version')
    changeCheckpoint()
    await publish('a change of 80 words')
    await cli(second, 'export', 'large', exported)
  }),
)
if ((await hashOfData(file)) !== (await hashOfData(exported))) throw new Error("The follower's export differs.")
console.log("The follower's export equals the file")
