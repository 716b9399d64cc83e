import { once } from 'node:events'
import { connect, createServer } from 'node:net'
import { expect, onTestFinished, test } from 'vitest'
import { Links } from '../../../scripts/testnet/chaos/links.js'

/** Node 0 echoes. Returns the links, and a way to call node 0 as another node. */
async function echoing() {
  const links = new Links()
  const server = createServer((socket) => socket.on('error', () => {}).pipe(socket))
  await once(server.listen(0, '127.0.0.1'), 'listening')
  onTestFinished(() => {
    links.close()
    server.close()
  })
  const port = await links.open(0)
  links.route(0, server.address().port)
  const dial = (node) => {
    const socket = connect(port, '127.0.0.1').on('error', () => {})
    socket.write(Uint8Array.of(node))
    return socket
  }
  return { links, dial }
}

async function echo(socket, length) {
  const wanted = socket.bytesRead + length
  socket.resume().write(Buffer.alloc(length))
  while (socket.bytesRead < wanted) await once(socket, 'data')
}

const closed = (socket) => new Promise((resolve) => socket.resume().on('close', resolve))

test('a reset ends and refuses the connections of one link only', async () => {
  const { links, dial } = await echoing()
  const [cut, spared] = [dial(1), dial(2)]
  await Promise.all([echo(cut, 10), echo(spared, 10)])
  const heal = links.impair([1], [0], 'reset')
  await Promise.all([closed(cut), closed(dial(1)), echo(spared, 10)])
  heal()
  await echo(dial(1), 10)
  expect(links.carried).toBeGreaterThanOrEqual(70)
})

test('silence holds bytes back until it ends, and a throttle slows them', async () => {
  const { links, dial } = await echoing()
  const heal = links.impair([0], [1], 'silence')
  const held = dial(1)
  const answered = echo(held, 10)
  links.impair([0], [2], 10_000)
  const began = performance.now()
  await echo(dial(2), 2000)
  expect(performance.now() - began).toBeGreaterThan(190)
  expect(held.bytesRead).toBe(0)
  heal()
  await answered
})
