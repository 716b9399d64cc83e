// An archive in a real folder and a real S3 server. test/simulate/archive.test.ts has the faults that take minutes.
import { execFileSync } from 'node:child_process'
import { once } from 'node:events'
import { existsSync, mkdirSync, readdirSync, readFileSync, rmSync, statSync, writeFileSync } from 'node:fs'
import { createServer, request } from 'node:http'
import { join } from 'node:path'
import { afterEach, describe, expect, onTestFinished, test, vi } from 'vitest'
import { systemClock } from '../../src/clock.js'
import { createNode } from '../../src/index.js'
import { openBucket, parseArchive } from '../../src/node/archive/buckets/open.js'
import { eachAtOnce, Objects } from '../../src/node/archive/objects.js'
import { cli, LOOPBACK, loadModel, saveModel, scratch, spawnCli, startDaemon } from '../support/daemon.js'
import { bitsOf, liveBits, nextEvent, nudge, randomModel, startNode } from '../support/nodes.js'
import { lacks, minio, tinyproxy } from '../support/servers.js'

const { signal } = new AbortController()
const stubEnv = (env) => Object.entries(env).map(([name, value]) => vi.stubEnv(name, value))
afterEach(() => vi.unstubAllEnvs())

async function opened(archive, proxy) {
  const bucket = await openBucket(archive, proxy)
  onTestFinished(() => bucket.close())
  return bucket
}

const inFolder = async () => ({ archive: join(scratch(), 'new', 'archive'), env: {} })
const inS3 = async () => ({ archive: 's3://models/a b/é+1', ...(await minio()) })

describe.each([
  ['a folder', inFolder, false],
  ['S3', inS3, lacks('minio')],
])('%s', (_, start, isSkipped) => {
  test.skipIf(isSkipped)('keeps what a bucket promises, past one page', async () => {
    const { archive, env } = await start()
    stubEnv(env)
    const objects = new Objects({ bucket: await opened(archive), mesh: 'mesh', clock: systemClock, stopped: signal })
    expect([await objects.list('a'), await objects.get('a/0', 9), await objects.otherMeshes()]).toEqual([
      [],
      undefined,
      [],
    ])
    const names = Array.from({ length: 1003 }, (_, at) => `b/${at}`)
    await eachAtOnce(
      [...names, '../ab/other'].map((name) => join('a', name)),
      (key) => objects.put(key, Buffer.from(key)),
    )
    await objects.put('a/b/0', new Uint8Array())
    await objects.remove(['a/b/1', 'a/b/none'])
    const listed = await objects.list('a')
    expect(listed.map(({ key }) => key).sort()).toEqual(names.filter((name) => name !== 'b/1').sort())
    expect(listed.slice(0, 2).map(({ size, modified }) => [size, Math.abs(modified - Date.now()) < 600_000])).toEqual([
      [0, true],
      [6, true],
    ])
    await objects.put('large', new Uint8Array(20_000_000))
    expect([String(await objects.get('a/b/7', 5)), (await objects.get('large', 9)).length < 10_000_000]).toEqual([
      'a/b/7',
      true,
    ])
  })

  test.skipIf(isSkipped)('restores the head and a channel once every member and its disk are gone', async () => {
    const { archive, env } = await start()
    const dir = scratch()
    const { json: made } = await cli('init', join(dir, 'mesh'), '--json')
    const flags = (role) => [...LOOPBACK, '--archive', archive, '--join-file', join(dir, 'mesh', `${role}.ticket`)]
    const writer = await startDaemon({ flags: [...flags('writer'), '--http', '0'], env })
    const tensors = randomModel(700_000)
    const steps = []
    for (const step of [1, 2, 3]) {
      await saveModel(join(dir, 'in/'), nudge(tensors, step), {
        files: new Map([['notes.txt', Buffer.from(`${step}`)]]),
      })
      await writer.json('publish', 'm', join(dir, 'in'), '--expect', `${step - 1}`)
      steps.push(bitsOf(tensors))
      if (step !== 2) continue
      await writer.json('promote', 'm', 'stable')
      await writer.line({ event: 'archived', seq: 2 })
      expect(await (await fetch(`${writer.ready.http}metrics`)).text()).toContain(
        'weightsync_model_archive_lag_versions{model="m"} 0',
      )
    }
    expect((await writer.stop()).code).toBe(0)
    for (const gone of [writer.dir, join(dir, 'mesh', 'owner')]) rmSync(gone, { recursive: true })

    const follow = async (seq, ...more) => {
      const follower = await startDaemon({ flags: [...flags('reader'), ...more], env })
      await follower.line({ event: 'version', seq })
      await follower.json('export', 'm', join(dir, `${seq}.safetensors`))
      expect(bitsOf(await loadModel(join(dir, `${seq}.safetensors`)))).toEqual(steps[seq - 1])
      expect((await follower.run('status')).stdout).toMatch(/State +ready[\s\S]*Archive .* \(up to date\)/)
    }
    await Promise.all([follow(3), follow(2, '--channel', 'stable')])

    const read = (...args) => spawnCli([...args, '--archive', archive], env).ended
    const { json: log } = await read('log', 'm', '--mesh', made.mesh, '--json')
    expect(log.versions.map(({ seq, retained, channels }) => [seq, retained, channels])).toEqual([
      [3, true, []],
      [2, true, ['stable']],
      [1, true, []],
    ])
    await read('export', 'm', join(dir, 'out/'), '--at', 'stable', '--join-file', join(dir, 'mesh', 'reader.ticket'))
    expect([bitsOf(await loadModel(join(dir, 'out'))), readFileSync(join(dir, 'out', 'notes.txt'), 'utf8')]).toEqual([
      steps[1],
      '2',
    ])
  })
})

/** A folder with one version, whose writer has stopped. */
async function archived() {
  const archive = join(scratch(), 'archive')
  const owner = await createNode({ archive })
  const [ticket, tensors] = [await owner.invite(), randomModel(700_000)]
  await owner.model('m').publish(tensors)
  await owner.stop()
  const files = readdirSync(archive, { recursive: true }).map((name) => join(archive, name))
  return { archive, ticket, tensors, mesh: owner.mesh, files }
}

test('the library follows an archive by a ticket whose inviter is gone, and other users cannot read the folder', async () => {
  const { archive, ticket, tensors, files } = await archived()
  const model = (await startNode({ join: ticket, archive })).model('m')
  await model.waitFor(1)
  expect(await liveBits(model)).toEqual(bitsOf(tensors))
  expect([archive, ...files].filter((path) => statSync(path).mode & 0o007)).toEqual([])
})

test('export writes nothing from an archive that is not the trusted one, or not whole', async () => {
  const { archive, mesh, files } = await archived()
  const out = join(scratch(), 'out.safetensors')
  const refusal = async (...args) => (await cli('export', ...args, '--archive', archive, '--json')).json.error
  const other = (await startNode()).mesh
  expect(
    await Promise.all([
      refusal('m', out),
      refusal('m', out, '--mesh', other),
      refusal('n', out, '--mesh', mesh),
      refusal('m', out, '--mesh', mesh, '--at', '7'),
    ]),
  ).toMatchObject([
    { code: 'bad_argument' },
    { code: 'wrong_mesh' },
    { code: 'not_found', message: expect.stringContaining('It has "m"') },
    { code: 'not_found' },
  ])
  const piece = files.find((path) => statSync(path).size > 500_000)
  writeFileSync(piece, readFileSync(piece).reverse())
  expect(await refusal('m', out, '--mesh', mesh)).toMatchObject({
    code: 'damaged',
    message: expect.stringContaining(piece),
  })
  expect(existsSync(out)).toBe(false)
})

test("another mesh's records, and what is no record, are named and not followed", async () => {
  const [ours, theirs] = [await archived(), await archived()]
  const stranger = await startNode({ join: theirs.ticket, archive: ours.archive })
  await expect.poll(() => stranger.status().archive.problem?.code, { timeout: 60_000 }).toBe('wrong_mesh')
  const forged = join(scratch(), ours.mesh)
  execFileSync('cp', ['-r', join(theirs.archive, theirs.mesh), forged])
  const node = await startNode({ join: ours.ticket, archive: join(forged, '..') })
  await expect.poll(() => node.status().archive.problem?.code, { timeout: 60_000 }).toBe('damaged')
  expect(node.status().models).toEqual({})
})

test('a stop that cannot finish the copy fails, and the next run finishes it', async () => {
  const [dir, archive] = [scratch(), join(scratch(), 'archive')]
  writeFileSync(archive, 'no folder')
  const node = await createNode({ dir, archive })
  await node.model('m').publish(randomModel())
  await expect(node.stop()).rejects.toMatchObject({
    code: 'io_error',
    message: expect.stringContaining('Check that it is a folder'),
  })
  rmSync(archive)
  mkdirSync(archive)
  expect((await nextEvent(await startNode({ dir, archive }), 'archived')).version.seq).toBe(1)
})

test('an archive is a path or an s3:// URL', () => {
  expect(['S3://b//a/', ' s3://b ', '/a/../b/'].map(parseArchive)).toEqual(['s3://b/a', 's3://b', '/b'])
  for (const wrong of ['', 's3://', 's3:/b', 'gs://b', 'https://host/b', 's3://key:hush@b', 's3://b/../c', 7])
    expect(() => parseArchive(wrong)).toThrow(/^(?!.*hush).*s3:\/\/BUCKET/)
})

test.skipIf(lacks('minio', 'tinyproxy'))(
  'each failure of S3 has its code and remedy, and a proxy carries it',
  async () => {
    const { env, port, stop } = await minio()
    const failure = async (changes, archive = 's3://models', proxy = undefined) => {
      stubEnv({ ...env, ...changes })
      const bucket = await opened(archive, proxy)
      return bucket.put('a', Buffer.from('a'), signal).catch(({ code, message }) => `${code}: ${message}`)
    }
    expect(await failure({ AWS_SECRET_ACCESS_KEY: 'hush' })).toMatch(/^forbidden: (?!.*hush).*Check AWS_ACCESS_KEY_ID/)
    expect(await failure({}, 's3://absent')).toMatch(/^not_found: .*Create the bucket/)

    const proxy = await tinyproxy('hush', port)
    expect(await failure({}, 's3://models', `worker:hush@127.0.0.1:${proxy.port}`)).toBeUndefined()
    expect(await failure({}, 's3://models', `worker:hush2@127.0.0.1:${proxy.port}`)).toMatch(
      /^unreachable: (?!.*hush).*user and password/,
    )

    const asked = []
    let refusals = 2
    const front = createServer((incoming, reply) => {
      asked.push(incoming.url)
      if (refusals-- > 0) return reply.writeHead(503).end('<Error><Code>SlowDown</Code></Error>')
      const { method, url: path, headers } = incoming
      incoming.pipe(
        request({ host: '127.0.0.1', port, method, path, headers }, (answer) =>
          answer.pipe(reply.writeHead(answer.statusCode, answer.headers)),
        ),
      )
    }).listen(0, '127.0.0.1')
    onTestFinished(() => front.close())
    await once(front, 'listening')
    const fronted = `http://127.0.0.1:${front.address().port}`
    expect(await failure({ AWS_ENDPOINT_URL: fronted })).toBeUndefined()
    refusals = Infinity
    expect(await failure({ AWS_ENDPOINT_URL: fronted })).toMatch(/^busy: /)

    asked.length = 0
    const keyless = { AWS_ACCESS_KEY_ID: '', AWS_EC2_METADATA_DISABLED: '', AWS_EC2_METADATA_SERVICE_ENDPOINT: fronted }
    expect([await failure(keyless), asked]).toEqual([expect.stringMatching(/^forbidden: .*there are no keys/), []])
    await stop()
    expect(await failure({})).toMatch(/^unreachable: /)
  },
)
