// Time and traffic against the size of the mesh, with a 256 KiB model and up to 34 followers to a process.
// Usage: node dist/bench/mesh/scale.js [NODES...]
import { type ChildProcess, fork } from 'node:child_process'
import { subscribe } from 'node:diagnostics_channel'
import { once } from 'node:events'
import type { Socket } from 'node:net'
import { setTimeout as delay } from 'node:timers/promises'
import { fileURLToPath } from 'node:url'
import { createNode, type WeightSyncNode } from '../../src/index.js'
import { check, digestOf, MIB, MODEL, median, nudge, randomModel, secondsSince, show, until } from './common.js'

const PER_PROCESS = 34
/** Nodes that each process starts at once. */
const WAVE = 5
const VERSIONS = 3
const IDLE_S = 15
const PATIENCE_MS = 300_000

/** Each connection is counted by the side that dialled, in both directions, with Noise and yamux. */
const sockets: Socket[] = []
subscribe('net.client.socket', (message) => sockets.push((message as { socket: Socket }).socket))

const nodes: WeightSyncNode[] = []
const reach = (node: WeightSyncNode, seq: number): Promise<unknown> =>
  node.model(MODEL).waitFor(seq, { signal: AbortSignal.timeout(PATIENCE_MS) })

/** What each process can be asked. */
const tasks = {
  join: async ({ ticket, count }: { ticket: string; count: number }): Promise<void> => {
    while (nodes.length < count) {
      const wave = { length: Math.min(WAVE, count - nodes.length) }
      nodes.push(...(await Promise.all(Array.from(wave, () => createNode({ join: ticket, joinTimeout: PATIENCE_MS })))))
      await tasks.reach(1)
      console.error(`${nodes.length} of this process's ${count} have joined.`)
    }
  },
  reach: async (seq: number): Promise<void> => void (await Promise.all(nodes.map((node) => reach(node, seq)))),
  usage: async (): Promise<{ bytes: number; cpuMs: number }> => {
    const { user, system } = process.cpuUsage()
    const bytes = sockets.reduce((sum, socket) => sum + socket.bytesRead + (socket.bytesWritten ?? 0), 0)
    return { bytes, cpuMs: (user + system) / 1000 }
  },
  inspect: (): Promise<{ links: number; online: number; problems: string[]; digest: string }[]> =>
    Promise.all(
      nodes.map(async (node) => {
        const { peers, problems } = node.status()
        return {
          links: peers.filter(({ connected }) => connected).length,
          online: peers.filter(({ online }) => online).length,
          problems: problems.map(({ code }) => code),
          digest: await node.model(MODEL).read(({ tensors }) => digestOf(tensors)),
        }
      }),
    ),
}
type Tasks = typeof tasks

async function ask<N extends keyof Tasks>(
  child: ChildProcess,
  name: N,
  ...args: Parameters<Tasks[N]>
): Promise<Awaited<ReturnType<Tasks[N]>>> {
  child.send({ name, args })
  return (await once(child, 'message'))[0].result
}

async function measure(size: number): Promise<void> {
  const publisher = await createNode()
  nodes.splice(0, Infinity, publisher)
  const model = publisher.model(MODEL)
  const tensors = randomModel(MIB / 4)
  await model.publish(tensors)
  const ticket = await publisher.invite()
  const processes = Math.max(2, Math.ceil(size / PER_PROCESS))
  const children = Array.from({ length: processes }, () => fork(fileURLToPath(import.meta.url), { detached: true }))
  for (const child of children) child.on('exit', (code) => code && process.exit(1))
  await Promise.all(children.map((child) => once(child, 'message')))
  const inspect = async (): ReturnType<Tasks['inspect']> =>
    (await Promise.all([tasks.inspect(), ...children.map((child) => ask(child, 'inspect'))])).flat()

  /** What the work costs each node, on average. */
  async function cost(work: () => Promise<unknown>): Promise<{ seconds: number; KiB: number; cpuMs: number }> {
    const total = async (): Promise<number[]> => {
      const all = await Promise.all([tasks.usage(), ...children.map((child) => ask(child, 'usage'))])
      return [all.reduce((sum, { bytes }) => sum + bytes / 1024, 0), all.reduce((sum, { cpuMs }) => sum + cpuMs, 0)]
    }
    const before = await total()
    const start = performance.now()
    await work()
    const seconds = secondsSince(start)
    const [KiB, cpuMs] = (await total()).map((value, index) => Math.round((value - before[index]) / size))
    return { seconds, KiB, cpuMs }
  }

  const shareOf = (index: number): number => Math.floor((size - 1 + index) / processes)
  const joining = await cost(() =>
    Promise.all(children.map((child, index) => ask(child, 'join', { ticket, count: shareOf(index) }))),
  )
  show({ size, joining })
  await until('all know all', PATIENCE_MS / 1000, async () => {
    await delay(3000)
    return (await inspect()).every(({ online }) => online === size - 1)
  })
  await delay(2000)

  const steps: { applied: number; seconds: number; KiB: number; cpuMs: number }[] = []
  let deltaBytes = 0
  for (let seq = 2; seq < 2 + VERSIONS; seq++) {
    let applied = 0
    const step = await cost(async () => {
      const start = performance.now()
      const publishing = model.publish(nudge(tensors), { wait: true, timeout: PATIENCE_MS })
      await Promise.all(children.map((child) => ask(child, 'reach', seq)))
      applied = secondsSince(start)
      const { acks, bytes } = await publishing
      deltaBytes = bytes
      if (acks.length !== size - 1) check(`${acks.length} of ${size - 1} acked version ${seq}`, false)
    })
    steps.push({ applied, ...step })
    show({ size, seq, ...steps.at(-1) })
  }
  const typical = (key: keyof (typeof steps)[0]): number => median(steps.map((step) => step[key]))
  const version = {
    applied: typical('applied'),
    acked: typical('seconds'),
    KiB: typical('KiB'),
    cpuMs: typical('cpuMs'),
  }
  await delay(3000)
  const idle = await cost(() => delay(IDLE_S * 1000))

  const found = await inspect()
  const links = found.map((node) => node.links)
  show({
    size,
    deltaBytes,
    version,
    idlePerSecond: { KiB: Number((idle.KiB / IDLE_S).toFixed(1)), cpuMs: Number((idle.cpuMs / IDLE_S).toFixed(1)) },
    links: { least: Math.min(...links), median: median(links), most: Math.max(...links) },
    problems: [...new Set(found.flatMap(({ problems }) => problems))],
  })
  check(
    `all ${size} nodes hold the last version bit for bit`,
    found.length === size && found.every(({ digest }) => digest === digestOf(tensors)),
  )
  for (const child of children) child.disconnect()
  await publisher.stop()
}

if (process.send) {
  process.on('disconnect', () => process.exit())
  process.on('message', async ({ name, args }: { name: keyof Tasks; args: [never] }) =>
    process.send?.({ result: await tasks[name](...args) }),
  )
  process.send('ready')
} else {
  for (const size of process.argv.length > 2 ? process.argv.slice(2).map(Number) : [10, 30, 100]) await measure(size)
}
