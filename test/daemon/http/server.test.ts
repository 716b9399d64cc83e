import { once } from 'node:events'
import { get } from 'node:http'
import { connect } from 'node:net'
import { text } from 'node:stream/consumers'
import { expect, test } from 'vitest'
import { joinNode, nextEvent, nudge, randomModel, startNode } from '../../support/nodes.js'
import { serve } from './serve.js'

test('a node is healthy at once, and ready when it holds a model', async () => {
  const node = await startNode()
  const http = await serve(node)
  expect(await http.get('healthz')).toMatchObject({ status: 200, text: 'ok\n' })
  expect(await http.get('readyz')).toMatchObject({ status: 503, text: 'not ready\nThis node holds no model yet.\n' })
  await node.model('policy').publish(randomModel())
  expect(await http.get('readyz?probe=1')).toMatchObject({ status: 200, text: 'ready\n' })
})

test('readiness waits for every model that was asked for, and for local clients', async () => {
  const node = await startNode({ models: ['policy', 'critic'] })
  const http = await serve(node)
  const version = await node.model('policy').publish(randomModel())
  expect(await http.get('readyz')).toMatchObject({ status: 503, text: expect.stringContaining('--model') })
  await node.model('critic').publish(randomModel())
  const client = node.model('policy').attach()
  expect((await http.get('readyz')).text).toMatch(/"policy" is at version 1\. A local client/)
  client.holds(version)
  expect((await http.get('readyz')).status).toBe(200)
})

test('a follower that a reader holds back says so, and then recovers', async () => {
  const owner = await startNode()
  const follower = await joinNode(owner, 'reader', { lockTimeout: 50 })
  const http = await serve(follower)
  const tensors = randomModel()
  await owner.model('policy').publish(tensors, { wait: true })
  await follower.model('policy').read(async () => {
    const pending = nextEvent(follower, 'ack', ({ code }) => code === 'pending')
    await owner.model('policy').publish(nudge(tensors, 1))
    await pending
    expect(await http.get('readyz')).toMatchObject({
      status: 503,
      text: expect.stringMatching(/"policy" is 1 version behind\..* pending: /),
    })
    expect(await http.metrics()).toMatchObject({ ready: 0, 'model_lag_versions{model="policy"}': 1 })
    expect((await http.get('/')).text).toContain('is 1 version behind')
  })
  await follower.model('policy').waitFor(2)
  expect((await http.get('readyz')).status).toBe(200)
})

test('it is read-only, and serves only its own paths', async () => {
  const http = await serve(await startNode())
  for (const method of ['POST', 'PUT', 'DELETE']) {
    const { status, headers } = await http.get('/', { method, body: 'x' })
    expect([status, headers.get('allow')]).toEqual([405, 'GET, HEAD'])
  }
  expect(await http.get('healthz', { method: 'HEAD' })).toMatchObject({ status: 200, text: '' })
  for (const path of ['/v1/status', '/constructor', '/%zz']) expect((await http.get(path)).status).toBe(404)
  const policy = (await http.get('/')).headers.get('content-security-policy')
  expect(policy).toContain("default-src 'none'")
  expect(policy).not.toMatch(/unsafe|http|\*/)
})

test('on loopback it answers only to names of this machine', async () => {
  const { url } = await serve(await startNode())
  async function statusFor(host) {
    const [response] = await once(get(`${url}healthz`, { headers: { host } }), 'response')
    await text(response)
    return [host, response.statusCode]
  }
  for (const host of ['localhost', 'LocalHost:8080', '127.0.0.1:1', '127.9.9.9', '[::1]:9447'])
    expect(await statusFor(host)).toEqual([host, 200])
  for (const host of ['example.test', 'localhost.example.test', '127.0.0.1.example.test', 'a@localhost', '192.0.2.1'])
    expect(await statusFor(host)).toEqual([host, 403])
})

test('it serves on after a malformed request, and closes with a connection open', async () => {
  const http = await serve(await startNode())
  const port = Number(new URL(http.url).port)
  expect(await text(connect(port, '127.0.0.1').end('nonsense\r\n\r\n'))).toMatch(/^HTTP\/1.1 400/)
  // As a load balancer's check sends it, with no Host.
  const bare = connect(port, '127.0.0.1')
  bare.write('GET /healthz HTTP/1.0\r\nConnection: keep-alive\r\n\r\n')
  expect(String(await once(bare, 'data'))).toMatch(/^HTTP\/1.1 200/)
  await Promise.all([once(bare, 'close'), http.close()])
})

test('a port that is taken is a named error', async () => {
  const node = await startNode()
  const port = Number(new URL((await serve(node)).url).port)
  await expect(serve(node, { port })).rejects.toMatchObject({
    code: 'cannot_listen',
    message: expect.stringMatching(/EADDRINUSE.*--http/),
  })
})
