import { once } from 'node:events'
import { createServer } from 'node:net'
import { expect, onTestFinished, test } from 'vitest'
import { startListening } from '../../src/daemon/setup/ports.js'
import { WeightSyncError } from '../../src/errors.js'

const listen = ['/ip4/127.0.0.1/tcp/0']
const echo = async (addresses) => addresses

test('a remembered port is used while it is free, and left when it is not', async () => {
  const { port } = await startListening({ listen }, echo)
  expect(await startListening({ listen, port }, echo)).toEqual({ started: [`/ip4/127.0.0.1/tcp/${port}`], port })

  const squatter = createServer().listen(port, '127.0.0.1')
  onTestFinished(() => void squatter.close())
  await once(squatter, 'listening')
  const moved = await startListening({ listen, port }, echo)
  expect(moved.taken).toBe(port)
  expect(moved.started).toEqual([`/ip4/127.0.0.1/tcp/${moved.port}`])
  expect(moved.port).not.toBe(port)
})

test('the default addresses never leave a remembered port', async () => {
  const tried = []
  const taken = async (addresses) => {
    tried.push(addresses[0])
    throw new WeightSyncError('cannot_listen', 'Taken.')
  }
  await expect(startListening({ port: 7448 }, taken)).rejects.toThrow(/7448.*--forget port/)
  expect(tried).toEqual(['/ip4/0.0.0.0/tcp/7448'])
})
