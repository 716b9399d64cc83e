// Times one system, a publisher and a follower in two processes, as it passes consecutive steps on.
import { mkdirSync, mkdtempSync, rmSync } from 'node:fs'
import { join } from 'node:path'
import { type Agent, script, withAgents } from './agent.js'
import type { Link, Place } from './network.js'
import { SCRATCH } from './setup.js'

/** Each peer's script in peers/, and its argument. */
export const PEERS = {
  'xor-zstd': ['xor_zstd.py', 'adler32'],
  'xor-zstd-xxh3': ['xor_zstd.py', 'xxh3'],
  gloo: ['gloo.py'],
  'rsync-whole': ['rsync.py', '--whole-file'],
  'rsync-delta': ['rsync.py', '--compress'],
  flower: ['flower.py'],
  hivemind: ['hivemind_state.py'],
}
export type System = 'weightsync' | keyof typeof PEERS

export interface Sample {
  ms: number
  /** The payload, where the system tells it. */
  bytes?: number
  wireBytes?: number
  /** XOR plus zstd's encode and apply, without the network. */
  workMs?: number
  /** The rest is weightsync's alone. `stallMs` is the longer of the two processes'. */
  publishMs?: number
  lockMs?: number
  stallMs?: number
  peakBytes?: number
  modelBytes?: number
}

export interface Setup {
  system: System
  python: string
  place: Place
  files: string[]
  tiles: number
}

type Reply = Omit<Sample, 'ms'> & { at: number; started: number; fetchedBytes: number; crc: number }

function commandOf({ system, python }: Setup): string[] {
  if (system === 'weightsync') return script('node-agent.js')
  const [name, ...rest] = PEERS[system]
  return [python, '-B', join('bench/speed/peers', name), ...rest]
}

/** Fails unless the follower holds the publisher's bytes. */
async function check(publisher: Agent, follower: Agent): Promise<Omit<Sample, 'ms'>> {
  const [ours, { crc, stallMs, ...rest }] = await Promise.all(
    [publisher, follower].map((agent) => agent.call<Reply>('check')),
  )
  if (ours.crc !== crc) throw new Error("The follower's weights differ from the publisher's.")
  return { ...rest, stallMs: stallMs && Math.max(stallMs, ours.stallMs ?? 0) }
}

/** The publisher holds the first step, and listens. */
async function withPublisher<T>(
  setup: Setup,
  work: (
    publisher: Agent,
    withFollower: <U>(use: (follower: Agent, joining: object) => Promise<U>) => Promise<U>,
  ) => Promise<T>,
): Promise<T> {
  const { place, files, tiles } = setup
  const [first, second] = place.hosts
  const newFolder = (): string => mkdtempSync(join(SCRATCH, setup.system))
  mkdirSync(SCRATCH, { recursive: true })
  place.shape()
  try {
    return await withAgents([[...first.prefix, ...commandOf(setup)]], async (publisher) => {
      await publisher.call('load', { file: files[0], tiles })
      const address = await publisher.call<unknown>('listen', { ip: first.ip, dir: newFolder() })
      return work(publisher, (use) =>
        withAgents([[...second.prefix, ...commandOf(setup)]], (follower) =>
          use(follower, { ip: second.ip, dir: newFolder(), address, file: files[0] }),
        ),
      )
    })
  } finally {
    rmSync(SCRATCH, { recursive: true })
  }
}

/** On each link, times steps 1 to its count. Before each, an untimed change to step 0 warms the system up. */
export async function timeSteps(setup: Setup, counts: [Link, number][]): Promise<[Link, Sample[]][]> {
  if (setup.system !== 'weightsync') return timePair(setup, counts)
  // A follower keeps the pieces that it has fetched, so each link needs a new one.
  const results: [Link, Sample[]][] = []
  for (const count of counts) results.push(...(await timePair(setup, [count])))
  return results
}

function timePair(setup: Setup, counts: [Link, number][]): Promise<[Link, Sample[]][]> {
  const { place, files, tiles } = setup
  return withPublisher(setup, (publisher, withFollower) =>
    withFollower(async (follower, joining) => {
      const step = async (index: number): Promise<Sample> => {
        await publisher.call('load', { file: files[index], tiles })
        await Promise.all([publisher.call('prepare'), follower.call('prepare')])
        const before = place.sent()
        const [received, sent] = await Promise.all([follower.call<Reply>('receive'), publisher.call<Reply>('send')])
        if (received.fetchedBytes < (sent.bytes ?? 0)) throw new Error('The follower had some of the step already.')
        return {
          ms: received.at - sent.at,
          bytes: sent.bytes,
          wireBytes: before && (place.sent() ?? 0) - before,
          workMs: sent.workMs && sent.workMs + (received.workMs ?? 0),
          publishMs: sent.publishMs,
          lockMs: received.lockMs,
          ...(await check(publisher, follower)),
        }
      }
      await Promise.all([publisher.call('accept'), follower.call('connect', joining)])
      if (setup.system === 'weightsync') await step(2)
      const results: [Link, Sample[]][] = []
      for (const [link, count] of counts) {
        place.shape()
        await step(0)
        place.shape(link)
        const samples: Sample[] = []
        for (let index = 1; index <= count; index++) samples.push(await step(index))
        results.push([link, samples])
      }
      return results
    }),
  )
}

/** Times new followers, each from its `createNode` call until it holds the version that the publisher already has. */
export function timeJoins(setup: Setup, counts: [Link, number][]): Promise<[Link, Sample[]][]> {
  return withPublisher(setup, async (publisher, withFollower) => {
    const joinOnce = async (follower: Agent, joining: object): Promise<Sample> => {
      await publisher.call('prepare')
      const before = setup.place.sent()
      const { started, at, fetchedBytes } = await follower.call<Reply>('connect', joining)
      const wireBytes = before && (setup.place.sent() ?? 0) - before
      return { ms: at - started, bytes: fetchedBytes, wireBytes, ...(await check(publisher, follower)) }
    }
    const results: [Link, Sample[]][] = []
    for (const [link, count] of counts) {
      setup.place.shape(link)
      const samples: Sample[] = []
      while (samples.length < count) samples.push(await withFollower(joinOnce))
      results.push([link, samples])
    }
    return results
  })
}
