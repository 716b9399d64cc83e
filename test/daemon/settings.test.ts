import { writeFileSync } from 'node:fs'
import { expect, test } from 'vitest'
import { loadSettings, parseSettings, saveSettings, settingsPath } from '../../src/daemon/setup/settings.js'
import { scratch } from '../support/daemon.js'

const parse = (typed) => parseSettings(typed, (name) => `--${name}`)

test('addresses may be multiaddrs or HOST:PORT', () => {
  expect(parse({ listen: ['localhost:1', '[::1]:2', '/ip4/127.0.0.1/tcp/1'], announce: 'node.example:3' })).toEqual({
    listen: ['/ip4/127.0.0.1/tcp/1', '/ip6/::1/tcp/2'],
    announce: ['/dns/node.example/tcp/3'],
  })
})

test('a bare port for --http means loopback', () => {
  expect(parse({ http: '9447' }).http).toEqual({ host: '127.0.0.1', port: 9447 })
  expect(parse({ http: '[::]:80' }).http).toEqual({ host: '::', port: 80 })
})

test.each([
  { listen: '/ip4/127.0.0.1/udp/1' },
  { listen: '/ip4/300.0.0.1/tcp/1' },
  { listen: 'node.example:1' },
  { http: '70000' },
  { 'max-disk': '0' },
  { 'max-uploads': ['1', '2'] },
  { 'log-level': 'loud' },
  { seed: 'policy' },
  { seed: '=a' },
  { seed: ['policy=a', 'policy=b'] },
])('%j is refused by name', (typed) => {
  expect(() => parse(typed)).toThrow(new RegExp(`^--${Object.keys(typed)[0]}: `))
})

test('a file that was edited by hand is read, and keys from a later release are kept', async () => {
  const dir = scratch()
  const text = '\ufeff{"max-uploads": 4, "mdns": true, "http": null, "later": {"a": 1}}\r\n'
  writeFileSync(settingsPath(dir), Buffer.from(text, 'utf16le'))
  await saveSettings(dir, await loadSettings(dir))
  expect(await loadSettings(dir)).toEqual({ 'max-uploads': '4', mdns: 'true', later: { a: 1 } })
})

test('a damaged file is named', async () => {
  const dir = scratch()
  writeFileSync(settingsPath(dir), '{"mirror": ')
  await expect(loadSettings(dir)).rejects.toThrow(/settings\.json" is not JSON/)
})
