// Our way of driving Noise, against itself and against libp2p's own.
import { once } from 'node:events'
import { setImmediate } from 'node:timers/promises'
import { noise } from '@chainsafe/libp2p-noise'
import { describe, expect, test } from 'vitest'
import { sha256 } from '../../src/history/records/record.js'
import { BoundedStream, UNMETERED } from '../../src/streams/bounded-stream.js'
import { leanNoise } from '../../src/streams/noise.js'
import { seeded } from '../support/nodes.js'
import { rawPeer } from '../support/raw-peer.js'
import { noise as randomBytes } from '../weights/codec-samples.js'

const ECHO = '/test/echo'
const PATIENCE = 60_000
const BYTES = randomBytes(3_000_000, 1)

async function connect(dialling, listening, handler) {
  const addresses = { listen: ['/ip4/127.0.0.1/tcp/0'] }
  const { libp2p: server } = await rawPeer({ connectionEncrypters: [listening()], addresses })
  const { libp2p: client } = await rawPeer({ connectionEncrypters: [dialling()] })
  await server.handle(ECHO, handler)
  return client.dial(server.getMultiaddrs())
}

async function echo(raw) {
  const stream = new BoundedStream(raw, UNMETERED)
  for (let left = BYTES.length; left > 0; left -= 300_000) {
    const part = new Uint8Array(300_000)
    await stream.readInto(part, PATIENCE)
    await stream.write([part], PATIENCE)
  }
}

/** In writes of every order of size. `afterwards` gets each one's memory once the write has returned. */
async function sendAll(stream, seed, afterwards) {
  const random = seeded(seed)
  for (let offset = 0; offset < BYTES.length; ) {
    const part = BYTES.slice(offset, offset + Math.ceil(2 ** (18 * random())))
    await stream.write([part], PATIENCE)
    offset += part.length
    afterwards(part)
    if (random() < 0.1) await setImmediate()
  }
}

describe.each([
  ['ours', 'ours', leanNoise, leanNoise],
  ['ours', "libp2p's", leanNoise, noise],
  ["libp2p's", 'ours', noise, leanNoise],
])('from %s to %s', (_from, _to, dialling, listening) => {
  test('four streams at once carry their own bytes, there and back', async () => {
    const connection = await connect(dialling, listening, echo)
    const overwrite = dialling === leanNoise ? (part) => part.fill(0) : () => {}
    const roundTrip = async (seed) => {
      const stream = new BoundedStream(await connection.newStream(ECHO), UNMETERED)
      const back = new Uint8Array(BYTES.length)
      await Promise.all([sendAll(stream, seed, overwrite), stream.readInto(back, PATIENCE)])
      return sha256(back)
    }
    expect(await Promise.all([1, 2, 3, 4].map(roundTrip))).toEqual(Array(4).fill(sha256(BYTES)))
  })

  test('what is sent just before the connection closes arrives', async () => {
    const opened = Promise.withResolvers<EventTarget>()
    const connection = await connect(dialling, listening, opened.resolve)
    const stream = await connection.newStream(ECHO)
    const heard = once(await opened.promise, 'message')
    stream.send(Buffer.from('goodbye'))
    await connection.close()
    const [{ data }] = await heard
    expect(String(Buffer.from(data.subarray()))).toBe('goodbye')
  })
})
