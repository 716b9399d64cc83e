// A daemon, worked through the control API or through the command.
import { createReadStream, createWriteStream, statSync } from 'node:fs'
import type { IncomingMessage } from 'node:http'
import { join } from 'node:path'
import { pipeline } from 'node:stream/promises'
import { crc32 } from 'node:zlib'
import { download, type Request } from '../../src/cli/client.js'
import type { NodeStatus, Version } from '../../src/index.js'
import { MODEL, until } from '../mesh/common.js'
import { Daemon } from '../mesh/daemon.js'
import { CHANNEL, type Member, memberOf, type Ops, type Reply, type Seat } from './member.js'
import { timeCommand } from './time-command.js'

const PATIENCE_MS = 600_000

const mainOf = (build: string): string => join(build, 'dist/src/cli/main.js')

/** `{ maxMemory: 5 }` is `--max-memory 5`. */
function flags(options: object): string[] {
  return Object.entries(options).flatMap(([name, values]) =>
    [values ?? []].flat().flatMap((value) => [`--${name.replace(/[A-Z]/g, '-$&').toLowerCase()}`, `${value}`]),
  )
}

/** Runs the command of that checkout, and gives what it prints. */
export async function command<T>(build: string, words: string[], options: object): Promise<Reply<T>> {
  const { ms, stdout } = await timeCommand(process.execPath, mainOf(build), ...words, '--json', ...flags(options))
  return { ms, value: JSON.parse(stdout) }
}

const bodyOf = (file: string): Request['body'] => ({
  length: statSync(file).size,
  chunks: createReadStream(file, { highWaterMark: 2 ** 20 }),
})

export function daemonMember({ stage, side, build }: Seat, through: 'api' | 'cli'): Member {
  let daemon: Daemon
  let loaded = Buffer.alloc(0)
  let loadedBytes = 0
  const seqOf = async (version: Promise<Version>): Promise<number> => (await version).seq
  const weights = <T>(read: (body: IncomingMessage) => Promise<T>): Promise<T> =>
    download({ dir: daemon.dir, signal: new AbortController().signal }, `models/${MODEL}/weights`, {}, read)
  const api: Partial<Ops> = {
    async start({ dir, ...settings }) {
      daemon = new Daemon(dir, stage.place.hosts[side].prefix, mainOf(build))
      stage.add(await daemon.start(...flags({ ...settings, forget: 'all' })))
    },
    async stop() {
      await daemon.stop()
      await stage.stop(daemon)
    },
    invite: () => daemon.invite('learner'),
    publish: ({ file, waitFor }) => seqOf(daemon.call('POST', 'versions', { query: { waitFor }, body: bodyOf(file) })),
    reach: ({ seq }) => daemon.call('GET', 'wait', { query: { version: seq, timeout: PATIENCE_MS } }),
    rollback: ({ version }) => seqOf(daemon.call('POST', 'rollback', { json: { version, waitFor: 1 } })),
    promote: (json) => daemon.call('PUT', `channels/${CHANNEL}`, { json }),
    setQuorum: (json) => daemon.call('PATCH', 'policy', { json }),
    contribute: ({ file, base }) =>
      daemon.call('POST', 'contributions', { query: { base, wait: true }, body: bodyOf(file) }),
    status: async () => (await daemon.status()).models[MODEL]?.seq,
    export: ({ path }) => weights((body) => pipeline(body, createWriteStream(path, { flush: true }))),
    load: () =>
      weights(async (body) => {
        loadedBytes = 0
        for await (const chunk of body) loadedBytes += chunk.copy(loaded, loadedBytes)
      }),
    async archived({ seq }) {
      const loggedAt = (event: string): number =>
        Date.parse(`${daemon.events.find((line) => line.event === event && line.seq === seq)?.time}`)
      await until(`version ${seq} is archived`, PATIENCE_MS / 1000, () => loggedAt('archived') > 0)
      return loggedAt('archived') - loggedAt('version')
    },
    async crc(given) {
      const crcOf = async (chunks: AsyncIterable<Buffer> | Buffer[]): Promise<number> => {
        let [crc, headerLeft] = [0, -1]
        for await (const chunk of chunks) {
          if (headerLeft < 0) headerLeft = 8 + chunk.readUInt32LE()
          if (chunk.length > headerLeft) crc = crc32(chunk.subarray(headerLeft), crc)
          headerLeft = Math.max(0, headerLeft - chunk.length)
        }
        return crc
      }
      return given.loaded ? crcOf([loaded.subarray(0, loadedBytes)]) : weights(crcOf)
    },
  }
  // A download's header is longer than the file's. Filling makes the pages real, as a program's tensors are.
  const blank: Ops['blank'] = ({ file }) => {
    loaded = Buffer.allocUnsafe(statSync(file).size + 2 ** 16).fill(0)
  }
  if (through === 'api') return memberOf({ ...api, blank })

  let commandMs: number | undefined
  const run = async <T>(words: string[], options = {}): Promise<T> => {
    const { ms, value } = await command<T>(build, words, { dir: daemon.dir, ...options })
    commandMs = ms
    return value
  }
  const cli = memberOf({
    ...api,
    publish: ({ file, waitFor }) => seqOf(run(['publish', MODEL, file], { waitFor })),
    rollback: ({ version }) => seqOf(run(['rollback', MODEL, `${version}`], { waitFor: 1 })),
    promote: (options) => run(['promote', MODEL, CHANNEL], options),
    contribute: ({ file, base }) => run(['contribute', MODEL, file, '--wait'], { base }),
    status: async () => (await run<NodeStatus>(['status'])).models[MODEL]?.seq,
    export: ({ path }) => run(['export', MODEL, path]),
    verify: () => run(['verify', MODEL]),
  })
  return {
    async call(op, ...given) {
      commandMs = undefined
      const { ms, value } = await cli.call(op, ...given)
      return { ms: commandMs ?? ms, value }
    },
  }
}
