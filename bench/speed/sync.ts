// Times one system, a publisher and a follower in two processes, as it passes consecutive steps on.
import { join } from 'node:path'
import { type Agent, script, withAgents } from './agent.js'
import type { Link, Place } from './network.js'
import type { Sample } from './results.js'
import { withFolders } from './setup.js'

/** Each peer's script in peers/, and its argument. */
export const PEERS = {
  socket: ['bare_socket.py'],
  'rsync-whole': ['rsync.py', '--whole-file'],
  'rsync-delta': ['rsync.py', '--compress'],
  flower: ['flower.py'],
  hivemind: ['hivemind_state.py'],
}

export interface Setup {
  /** `library` is weightsync embedded in two TypeScript processes. */
  system: 'library' | keyof typeof PEERS
  python: string
  place: Place
  files: string[]
}

type Reply = Omit<Sample, 'ms'> & { at: number; started: number; fetchedBytes: number; crc: number }

function commandOf({ system, python }: Setup): string[] {
  if (system === 'library') return script('node-agent.js')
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
  const { place, files } = setup
  const [first, second] = place.hosts
  place.shape()
  return withFolders((newFolder) =>
    withAgents([[...first.prefix, ...commandOf(setup)]], async (publisher) => {
      await publisher.call('load', { file: files[0] })
      const address = await publisher.call<unknown>('listen', { ip: first.ip, dir: newFolder() })
      return work(publisher, (use) =>
        withAgents([[...second.prefix, ...commandOf(setup)]], (follower) =>
          use(follower, { ip: second.ip, dir: newFolder(), address, file: files[0] }),
        ),
      )
    }),
  )
}

/** Times steps 1 to `count`. An untimed change to step 0 first warms the system up. */
export function timeSteps(setup: Setup, link: Link, count: number): Promise<Sample[]> {
  const { place, files } = setup
  return withPublisher(setup, (publisher, withFollower) =>
    withFollower(async (follower, joining) => {
      const step = async (index: number): Promise<Sample> => {
        await publisher.call('load', { file: files[index % files.length] })
        await Promise.all([publisher.call('prepare'), follower.call('prepare')])
        const before = place.sent()
        const [received, sent] = await Promise.all([follower.call<Reply>('receive'), publisher.call<Reply>('send')])
        if (received.fetchedBytes < (sent.bytes ?? 0)) throw new Error('The follower had some of the step already.')
        return {
          ms: received.at - sent.at,
          bytes: sent.bytes,
          wireBytes: before && (place.sent() ?? 0) - before,
          publishMs: sent.publishMs,
          lockMs: received.lockMs,
          ...(await check(publisher, follower)),
        }
      }
      await Promise.all([publisher.call('accept'), follower.call('connect', joining)])
      if (setup.system === 'library') await step(2)
      await step(0)
      place.shape(link)
      const samples: Sample[] = []
      for (let index = 1; index <= count; index++) samples.push(await step(index))
      return samples
    }),
  )
}

/** Times new followers, each from its `createNode` call until it holds the version that the publisher already has. */
export function timeJoins(setup: Setup, link: Link, count: number): Promise<Sample[]> {
  return withPublisher(setup, async (publisher, withFollower) => {
    const joinOnce = async (follower: Agent, joining: object): Promise<Sample> => {
      await publisher.call('prepare')
      const before = setup.place.sent()
      const { started, at, fetchedBytes } = await follower.call<Reply>('connect', joining)
      const wireBytes = before && (setup.place.sent() ?? 0) - before
      return { ms: at - started, bytes: fetchedBytes, wireBytes, ...(await check(publisher, follower)) }
    }
    setup.place.shape(link)
    const samples: Sample[] = []
    while (samples.length < count) samples.push(await withFollower(joinOnce))
    return samples
  })
}

/** Times the `publish` call of two nodes with no follower, one with one thread and one with two, in turns. */
export function timeThreads(files: string[], count: number): Promise<Sample[][]> {
  const command = script('node-agent.js')
  return withFolders((newFolder) =>
    withAgents([command, command], async (...publishers) => {
      const samples: Sample[][] = [[], []]
      for (const [turn, index] of [0, 2, 0, ...Array.from({ length: count }, (_, at) => at + 1)].entries()) {
        for (const [at, publisher] of publishers.entries()) {
          await publisher.call('load', { file: files[index], isShared: true })
          if (turn === 0) await publisher.call('listen', { ip: '127.0.0.1', dir: newFolder(), threads: at + 1 })
          for (const each of publishers) await each.call('prepare')
          const { publishMs = 0 } = await publisher.call<Reply>('send')
          if (turn > 2) samples[at].push({ ms: publishMs })
        }
      }
      return samples
    }),
  )
}
