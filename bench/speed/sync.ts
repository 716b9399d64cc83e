// Systems that have a publisher and a follower in two processes of their own, and no module.
import { join } from 'node:path'
import { type Agent, script } from './agent.js'
import type { Sample } from './results.js'
import type { Contender, Stage, Timed } from './stage.js'

/** Each peer's script in peers/, and its argument. */
export const PEERS: Record<string, string[]> = {
  socket: ['bare_socket.py'],
  'rsync-whole': ['rsync.py', '--whole-file'],
  'rsync-delta': ['rsync.py', '--compress'],
  flower: ['flower.py'],
  hivemind: ['hivemind_state.py'],
}

export interface Setup {
  system: string
  /** For weightsync, embedded in two TypeScript processes: its checkout. */
  build?: string
  files: string[]
}

type Reply = Omit<Sample, 'ms'> & { at: number; started: number; fetchedBytes: number; crc: number }

function startAgent(stage: Stage, side: number, { system, build }: Setup): Agent {
  if (build) return stage.agent(side, [...script('node-agent.js'), build])
  const [name, ...rest] = PEERS[system]
  return stage.agent(side, [stage.python, '-B', join('bench/speed/peers', name), ...rest])
}

/** Fails unless the follower holds the publisher's bytes. */
async function check(publisher: Agent, follower: Agent): Promise<Omit<Sample, 'ms'>> {
  const [ours, { crc, stallMs, ...rest }] = await Promise.all(
    [publisher, follower].map((agent) => agent.call<Reply>('check')),
  )
  if (ours.crc !== crc) throw new Error("The follower's weights differ from the publisher's.")
  return { ...rest, stallMs: stallMs && Math.max(stallMs, ours.stallMs ?? 0) }
}

/** The publisher holds the first step, and listens. `joining` gives what a new follower connects with. */
async function startPublisher(stage: Stage, setup: Setup): Promise<{ publisher: Agent; joining(): object }> {
  const [[first, second], [file]] = [stage.place.hosts, setup.files]
  const publisher = startAgent(stage, 0, setup)
  await publisher.call('load', { file })
  const address = await publisher.call<unknown>('listen', { ip: first.ip, dir: stage.newFolder() })
  return { publisher, joining: () => ({ ip: second.ip, dir: stage.newFolder(), address, file }) }
}

export async function startPair(stage: Stage, setup: Setup): Promise<Contender> {
  const { place } = stage
  const { publisher, joining } = await startPublisher(stage, setup)
  const follower = startAgent(stage, 1, setup)
  await Promise.all([publisher.call('accept'), follower.call('connect', joining())])
  return async (step) => {
    await publisher.call('load', { file: setup.files[step % setup.files.length] })
    await stage.ready()
    await Promise.all([publisher.call('prepare'), follower.call('prepare')])
    const before = place.sent()
    const [received, sent] = await Promise.all([follower.call<Reply>('receive'), publisher.call<Reply>('send')])
    if (received.fetchedBytes < (sent.bytes ?? 0)) throw new Error('The follower had some of the step already.')
    const sample = {
      ms: received.at - sent.at,
      bytes: sent.bytes,
      wireBytes: before && (place.sent() ?? 0) - before,
      publishMs: sent.publishMs,
      lockMs: received.lockMs,
    }
    return { [setup.system]: { ...sample, ...(await check(publisher, follower)) } }
  }
}

/** Times new followers, each from its `createNode` call until it holds the version that the publisher already has. */
export async function timeJoins(stage: Stage, setup: Setup, count: number): Promise<Sample[]> {
  const { place, link } = stage
  const { publisher, joining } = await startPublisher(stage, setup)
  const samples: Sample[] = []
  place.shape(link)
  while (samples.length < count) {
    const follower = startAgent(stage, 1, setup)
    await publisher.call('prepare')
    const before = place.sent()
    const { started, at, fetchedBytes } = await follower.call<Reply>('connect', joining())
    const wireBytes = before && (place.sent() ?? 0) - before
    samples.push({ ms: at - started, bytes: fetchedBytes, wireBytes, ...(await check(publisher, follower)) })
    await stage.stop(follower)
  }
  return samples
}

/** Two processes with a bare libp2p node each, and the second one's address. */
export async function startBarePair(stage: Stage, build: string): Promise<{ agents: Agent[]; address: string }> {
  const agents = [0, 1].map((side) => stage.agent(side, [...script('latency-agent.js'), build]))
  return { agents, address: await agents[1].call('bare') }
}

/** Times updates of one element from `publish` to the ack, and round trips of a bare libp2p stream. */
export async function timeTiny(stage: Stage, build: string, count: number): Promise<Timed> {
  const { agents, address } = await startBarePair(stage, build)
  const [publisher, follower] = agents
  await follower.call('connect', { ticket: await publisher.call('listen') })
  const time = async (op: string): Promise<Sample[]> =>
    (await publisher.call<number[]>(op, { address, count })).map((ms) => ({ ms }))
  const timed = { echo: await time('echo'), weightsync: await time('publish') }
  await check(publisher, follower)
  return timed
}
