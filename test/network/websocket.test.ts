import { once } from 'node:events'
import { readFileSync } from 'node:fs'
import { createServer } from 'node:net'
import { join } from 'node:path'
import fc from 'fast-check'
import { afterEach, expect, onTestFinished, test, vi } from 'vitest'
import { WebSocket, WebSocketServer } from 'ws'
import { redact } from '../../src/daemon/log/redact.js'
import { createNode } from '../../src/index.js'
import { WebSocketConnection } from '../../src/node/libp2p/websocket-connection.js'
import { parseAddress, parseVia, urlOf } from '../../src/node/members/addresses.js'
import { parseProxy, proxyFor } from '../../src/proxy.js'
import { cli, loadModel, saveModel, scratch, spawnCli, startDaemon } from '../support/daemon.js'
import { bitsOf, joinNode, liveBits, nudge, randomModel, startNode } from '../support/nodes.js'
import { certificate, freePort, lacks, nginx, tinyproxy } from '../support/servers.js'

const NO_PROXY = { HTTPS_PROXY: '', https_proxy: '', NO_PROXY: '', no_proxy: '' }
const PASSWORD = 'hush.hush-9'

const withEnv = (env) => Object.entries({ ...NO_PROXY, ...env }).map(([name, value]) => vi.stubEnv(name, value))
afterEach(() => vi.unstubAllEnvs().useRealTimers())

test('a URL and its multiaddr name the same place', () => {
  expect(String(parseAddress('wss://weights.example/a/b'))).toBe('/dns/weights.example/tcp/443/tls/ws/http-path/a%2Fb')
  expect(parseVia(' ws://[::1]:81/ ')).toEqual({ address: '/ip6/::1/tcp/81/ws' })
  const url = fc.tuple(
    fc.constantFrom('ws', 'wss'),
    fc.oneof(fc.domain(), fc.ipV4()),
    fc.integer({ min: 1, max: 65_535 }),
    fc.webPath(),
  )
  fc.assert(
    fc.property(url, ([scheme, host, port, path]) => {
      const given = `${scheme}://${host}:${port}${path}`
      expect(urlOf(String(parseAddress(given))).href).toBe(new URL(given).href)
    }),
    { seed: 1, numRuns: 300 },
  )
  for (const wrong of [
    'https://weights.example',
    'wss://',
    'wss://weights.example/?a=1',
    `wss://me:${PASSWORD}@weights.example`,
  ])
    expect(() => parseVia(wrong)).toThrow(/^(?!.*hush).*wss:\/\/weights\.example\/mesh/)
})

test('a proxy is taken from HTTPS_PROXY but for NO_PROXY, and no text repeats its password', () => {
  const target = new URL('wss://weights.example/mesh')
  withEnv({ HTTPS_PROXY: 'proxy.example:3128' })
  expect(proxyFor(target, undefined).href).toBe('http://proxy.example:3128/')
  vi.stubEnv('NO_PROXY', 'localhost,.example')
  expect([proxyFor(target, undefined), proxyFor(target, 'https://other').host]).toEqual([undefined, 'other'])
  for (const wrong of ['socks5://me:hush@proxy', 'http://me:hush/hush@proxy', 'http://me:hush%@proxy'])
    expect(() => parseProxy(wrong)).toThrow(/^(?!.*hush).*%2F/)
  expect(redact("unknown option '--prxy=http://me:a@b/c@proxy:1'")).toBe(
    "unknown option '--prxy=http://me:[password]@proxy:1'",
  )
})

test('members sync both ways over a WebSocket with a path, and another path is named as the fault', async () => {
  withEnv({})
  const owner = await startNode({ listen: ['ws://127.0.0.1:0/a/b'] })
  const writer = await joinNode(owner, 'writer', { listen: [] })
  const tensors = randomModel(3_000_000)
  await owner.model('m').publish(tensors, { wait: true })
  await writer.model('m').publish(nudge(tensors, 1, 0.5), { wait: true })
  expect(await liveBits(owner.model('m'))).toEqual(bitsOf(tensors))
  const wrong = owner.addresses[0].replace('a%2Fb', 'c')
  await expect(createNode({ join: wrong, joinTimeout: 1500 })).rejects.toThrow('Check the path')
  expect((await fetch(urlOf(wrong).href.replace('ws', 'http'))).status).toBe(426)
})

async function pair() {
  const server = new WebSocketServer({ host: '127.0.0.1', port: 0 })
  await once(server, 'listening')
  const near = new WebSocket(`ws://127.0.0.1:${server.address().port}`, { autoPong: false })
  const [[far]] = await Promise.all([once(server, 'connection'), once(near, 'open')])
  onTestFinished(() => [near.terminate(), far.terminate(), server.close()])
  return {
    near,
    far,
    wrap: () => new WebSocketConnection(near, { log: Object.assign(() => {}, { trace() {}, error() {} }) }),
  }
}

test('a connection takes no more than its reader does, and goes on when that does', async () => {
  const { near, far, wrap } = await pair()
  const connection = wrap()
  far.pause()
  let sent = 0
  do sent += 65_536
  while (connection.send(new Uint8Array(65_536)))
  expect(near.bufferedAmount).toBeLessThan(3 * 65_536)
  const all = Promise.withResolvers()
  far.on('message', ({ length }) => {
    sent -= length
    if (sent === 0) all.resolve()
  })
  far.resume()
  await Promise.all([once(connection, 'drain'), all.promise])
})

test('an idle connection sends something well within a minute, and ends when the other side is silent', async () => {
  const { far, wrap } = await pair()
  vi.useFakeTimers({ toFake: ['setInterval'] })
  const connection = wrap()
  vi.advanceTimersByTime(30_000)
  await once(far, 'ping')
  vi.advanceTimersByTime(90_000)
  expect(connection.status).toBe('open')
  vi.advanceTimersByTime(60_000)
  expect(connection.status).toBe('aborted')
})

test('a proxy that never answers does not keep a node from stopping', async () => {
  const silent = createServer().listen(0, '127.0.0.1')
  onTestFinished(() => silent.close())
  const [owner] = await Promise.all([startNode({ listen: [] }), once(silent, 'listening')])
  const proxy = `127.0.0.1:${silent.address().port}`
  const joining = joinNode(owner, 'reader', { via: ['wss://localhost:1'], proxy, joinTimeout: 50 })
  const [[socket], node] = await Promise.all([once(silent, 'connection'), joining])
  await Promise.all([node.stop(), once(socket.resume(), 'close')])
  expect(socket.destroyed).toBe(true)
})

test.skipIf(lacks('openssl'))('a daemon listens with TLS itself, and says what it needs for that', async () => {
  const { cert, key } = certificate()
  const listen = ['--listen', 'wss://127.0.0.1:0/mesh']
  expect((await cli('run', '--dir', scratch(), ...listen)).stderr).toContain('--tls-cert and --tls-key')
  const owner = await startDaemon({ flags: [...listen, '--tls-cert', cert, '--tls-key', key] })
  const flags = ['--no-listen', '--join', (await owner.json('invite')).ticket]
  const wary = await spawnCli(['run', '--dir', scratch(), ...flags, '--join-timeout', '1s'], NO_PROXY).ended
  expect(wary.stderr).toContain('NODE_EXTRA_CA_CERTS')
  const reader = await startDaemon({ flags, env: { ...NO_PROXY, NODE_EXTRA_CA_CERTS: cert } })
  expect((await reader.json('status')).peers).toMatchObject([{ connected: true }])
})

test.skipIf(lacks('nginx', 'tinyproxy', 'openssl'))(
  'a follower that reaches only a proxy syncs from behind nginx',
  async () => {
    const [dir, tls, inner, outer] = [scratch(), certificate(), await freePort(), await freePort()]
    const [, location] = /```nginx\n([^`]+)```/.exec(readFileSync('docs/proxies.md', 'utf8'))
    await nginx(outer, tls, location.replace('7448', inner))
    const proxy = await tinyproxy(PASSWORD, outer)
    const url = `wss://localhost:${outer}/mesh`
    await cli('init', dir)
    const owner = await startDaemon({
      dir: join(dir, 'owner'),
      flags: ['--listen', `ws://127.0.0.1:${inner}/mesh`, '--announce', url],
    })
    const flags = ['--no-listen', '--join-file', join(dir, 'reader.ticket'), '--via', url, '--log-level', 'debug']
    const env = { ...NO_PROXY, NODE_EXTRA_CA_CERTS: tls.cert }
    const proxyWith = (password) => `http://worker:${password}@127.0.0.1:${proxy.port}`

    const refused = await startDaemon({ flags: [...flags, '--proxy', proxyWith('hush.wrong')], env })
    const { alone } = await refused.json('status')
    expect(alone.message).toMatch(/answered 40[17]\. Check the user and password/)
    await refused.stop()
    const again = await startDaemon({ dir: refused.dir, flags: [], env })
    expect(again.state.stderr).toContain(`--proxy http://127.0.0.1:${proxy.port}`)

    const follower = await startDaemon({ flags, env: { ...env, HTTPS_PROXY: proxyWith(PASSWORD) } })
    const tensors = randomModel(2_000_000)
    for (const step of [1, 2, 3]) {
      const path = await saveModel(join(dir, 'step.safetensors'), nudge(tensors, step))
      expect((await owner.json('publish', 'm', path, '--wait')).acks).toHaveLength(1)
    }
    await follower.json('export', 'm', join(dir, 'out.safetensors'))
    expect(bitsOf(await loadModel(join(dir, 'out.safetensors')))).toEqual(bitsOf(tensors))
    expect(proxy.said()).toContain(`CONNECT localhost:${outer}`)
    const statuses = await Promise.all([again, follower].map((each) => each.json('status')))
    expect(JSON.stringify([statuses, refused.state, again.state, follower.state])).not.toContain('hush')
  },
)
