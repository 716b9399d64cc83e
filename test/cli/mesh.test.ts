import { readdirSync, readFileSync, writeFileSync } from 'node:fs'
import { join } from 'node:path'
import { expect, test } from 'vitest'
import { cli, FIXTURES, joinDaemon, loadModel, saveModel, scratch, smallModel, startDaemon } from '../support/daemon.js'

const fileOf = (step, name = 'm.safetensors', options = {}) =>
  saveModel(join(scratch(), name), smallModel(step), options)

test('versions reach a follower, and can be listed, compared, pinned, exported and rolled back', async () => {
  const owner = await startDaemon()
  const follower = await joinDaemon(owner)
  const files = new Map([['config.json', Buffer.from('{}')]])
  const first = await owner.json('publish', 'org/m', await fileOf(1, 'folder', { files }), '--wait-for', '1')
  expect(first).toMatchObject({ seq: 1, acks: [{ applied: true, peer: follower.ready.peer }] })
  const spfc = await fileOf(2, 'm.spfc', { model: 'other', step: 2n ** 60n })
  const second = await owner.json('publish', 'org/m', spfc, '--wait', '--expect', '1', '--metadata', 'run=a=b')
  expect(second).toMatchObject({ seq: 2, step: String(2n ** 60n), changedElements: 2, metadata: { run: 'a=b' } })
  expect(await follower.json('status')).toMatchObject({ models: { 'org/m': { seq: 2, id: second.id } } })
  expect((await owner.run('status')).stdout).toMatch(new RegExp(`${follower.ready.peer} +reader +online +org/m@2`))
  expect(await follower.json('diff', 'org/m@1', 'org/m@head')).toMatchObject({ changedElements: 2 })
  expect(await follower.json('diff', spfc, `org/m@${second.id.slice(0, 12)}`)).toMatchObject({ identical: true })

  await owner.json('pin', 'org/m', '1', 'good')
  expect((await owner.run('rollback', 'org/m', 'good', '--expect', '1')).stderr).toContain('head_moved')
  expect(await owner.json('rollback', 'org/m', 'good', '--wait')).toMatchObject({ seq: 3, restores: { seq: 1 } })
  expect((await owner.run('log', 'org/m')).stdout).toMatch(/rollback to 1\n.*\n.*pin good\n$/)
  await owner.json('gc', '--target', '0')
  const out = join(scratch(), 'out')
  expect(await owner.json('export', 'org/m', out, '--at', 'good')).toMatchObject({ seq: 1, id: first.id })
  await owner.json('unpin', 'org/m', 'good')
  expect((await owner.json('status')).models['org/m'].pins).toEqual({})
  expect(await follower.json('export', 'org/m', out)).toMatchObject({ seq: 3 })
  expect(await loadModel(out)).toEqual(smallModel(1))
  expect(readFileSync(join(out, 'config.json'), 'utf8')).toBe('{}')

  expect(await follower.run('publish', 'org/m', spfc)).toMatchObject({ code: 1 })
  follower.child.kill('SIGSTOP')
  const late = await owner.run('publish', 'org/m', spfc, '--wait', '--timeout', '200ms', '--json')
  follower.child.kill('SIGCONT')
  expect(late).toMatchObject({ code: 1, json: { seq: 4, laggards: [{ peer: follower.ready.peer }] } })
  expect(late.stderr).toContain(follower.ready.peer)
})

test('publish casts, updates a part, and refuses what does not fit', async () => {
  const owner = await startDaemon()
  const fixture = (name) => join(FIXTURES, 'checkpoints', name)
  const first = await owner.json('publish', 'm', fixture('deepspeed'), '--dtype', 'bf16')
  expect(first).toMatchObject({ step: 40, modelBytes: 144, metadata: { epoch: '5' } })
  const part = ['publish', 'm', fixture('parameters.pt'), '--dtype', 'bf16']
  expect(await owner.run(...part)).toMatchObject({ code: 1, stderr: expect.stringMatching(/running_mean/) })
  expect(await owner.json(...part, '--partial', '--ignore', '1.running')).toMatchObject({
    missing: ['1.num_batches_tracked'],
  })

  await owner.json('publish', 'm', fixture('tied.pt'), '--new-layout')
  for (const name of ['t.safetensors', 't.spfc']) {
    const out = join(scratch(), name)
    await owner.json('export', 'm', out)
    expect(await owner.json('diff', out, 'm@head')).toMatchObject({ identical: true })
    expect(await owner.json('publish', 'm', out)).toMatchObject({ changedElements: 0 })
  }

  await owner.json('publish', 'n', await fileOf(1))
  const nan = await fileOf(Number.NaN)
  expect((await owner.run('publish', 'n', nan)).stderr).toMatch(/layer\..*non_finite/)
  await owner.line({ event: 'problem', code: 'non_finite' })
  expect(await owner.json('publish', 'n', nan, '--allow-non-finite')).toMatchObject({ seq: 2 })
})

test('push works without a daemon once its peer is allowed, and through one', async () => {
  const owner = await startDaemon()
  const [address] = owner.ready.addresses
  const dir = join(scratch(), 'pusher')
  const push = (...args) => cli('push', address, ...args, '--dir', dir, '--json')
  const spfc = await fileOf(1, 'm.spfc', { model: 'm' })
  const { peer } = (await cli('id', '--dir', dir, '--json')).json
  expect(await push(spfc)).toMatchObject({ code: 1 })
  await owner.json('allow', peer, '--role', 'writer')
  expect(await push(spfc)).toMatchObject({ code: 0, json: { status: 'applied', from: peer, version: { seq: 1 } } })

  const junk = join(scratch(), 'junk.spfc')
  writeFileSync(junk, 'NOPE, these are no weights')
  expect(await push(junk)).toMatchObject({ code: 1, json: { status: 'rejected', code: 'bad_magic' } })
  await owner.line({ event: 'problem', code: 'bad_magic' })
  expect(await push(await fileOf(2))).toMatchObject({ code: 2 })
  await owner.json('revoke', peer)
  expect(await push(spfc)).toMatchObject({ code: 1 })

  const writer = await joinDaemon(owner, { role: 'writer' })
  const ack = await writer.json('push', address, await fileOf(2), '--model', 'named')
  expect(ack).toMatchObject({ applied: true, from: writer.ready.peer })
  expect(await owner.json('diff', 'named@1', await fileOf(2))).toMatchObject({ identical: true })
})

test('a round takes its policy, shows who is missing, and merges', async () => {
  const owner = await startDaemon()
  const learners = [await joinDaemon(owner, { role: 'learner' }), await joinDaemon(owner, { role: 'learner' })]
  const { name } = await learners[0].json('status')
  const flags = `--quorum 2 --deadline 1h --strategy fedavg --trim 0.25 --max-staleness 0 --max-norm 100 --exclude a,b* --writers ${owner.ready.peer} --takeover 90s --minimum 2 --grace 5s --stale-weight 0.5 --top-k 0.03 --top-k-decay 0.9 --outer-lr 0.7 --outer-momentum 0.9 --outer-warmup 4 --buffers c`
  await owner.json('publish', 'm', await fileOf(0), '--wait-for', '2')
  expect((await owner.json('round', 'm', ...flags.split(' '))).policy).toEqual({
    quorum: 2,
    deadline: 3_600_000,
    strategy: 'fedavg',
    trim: 0.25,
    maxStaleness: 0,
    maxNorm: 100,
    exclude: ['a', 'b*'],
    writers: [owner.ready.peer],
    takeover: 90_000,
    minimum: 2,
    grace: 5000,
    staleWeight: 0.5,
    topK: 0.03,
    topKDecay: 0.9,
    outerLr: 0.7,
    outerMomentum: 0.9,
    outerWarmup: 4,
    buffers: ['c'],
  })
  const cleared = await owner.json('round', 'm', '--max-norm', 'none', '--exclude', 'none', '--top-k', 'none')
  expect(cleared.policy).toMatchObject({ quorum: 2, maxNorm: null, exclude: [], topK: null })

  const contribute = async (at, step, ...more) =>
    learners[at].run('contribute', 'm', await fileOf(step), '--base', '1', ...more)
  expect(await contribute(0, 4, '--samples', '3', '--metric', 'loss=1.5')).toMatchObject({ code: 0 })
  expect((await owner.run('round', 'm')).stdout).toMatch(
    new RegExp(`1 of 2[^]*${name} +${learners[1].ready.peer} +- +missing`),
  )
  expect((await contribute(1, 8, '--wait')).stdout).toContain('merged into version 2')
  expect(await owner.json('diff', 'm@2', await fileOf(5))).toMatchObject({ identical: true })
  expect((await owner.run('log', 'm')).stdout).toContain(`${name}  ${learners[0].ready.peer}  3 samples  loss 1.5`)
  expect(await contribute(0, 9, '--wait')).toMatchObject({ code: 1, stderr: expect.stringContaining('stale_base') })
})

test('verify attests with no daemon, checks a file anywhere, and names a damaged version', async () => {
  const owner = await startDaemon()
  const { peer } = owner.ready
  for (const step of [1, 2, 3]) await owner.json('publish', 'm', await fileOf(step))
  await owner.stop()
  const attestation = join(scratch(), 'm.json')
  const verified = await owner.json('verify', 'm', '--from', '1', '--to', '2', '--attest', attestation)
  expect(verified).toMatchObject({ ok: true, version: { seq: 2 }, counts: { records: 2, rebuilt: 2 } })

  const check = async (step, mesh) =>
    cli('verify', await fileOf(step), '--against', attestation, '--mesh', mesh, '--json')
  expect(await check(2, peer)).toMatchObject({ code: 0, json: { author: peer, attester: peer, version: { seq: 2 } } })
  expect(await check(3, peer)).toMatchObject({ code: 1, json: { error: { code: 'bad_hash' } } })
  expect(await check(2, (await cli('id', '--dir', scratch())).stdout)).toMatchObject({ code: 1 })

  const pieces = readdirSync(join(owner.dir, 'pieces'), { recursive: true, withFileTypes: true })
  for (const piece of pieces.filter((entry) => entry.isFile())) writeFileSync(join(piece.parentPath, piece.name), 'x')
  expect(await owner.run('verify', 'm')).toMatchObject({ code: 1, stdout: expect.stringMatching(/In version 1/) })
  const restarted = await startDaemon({ dir: owner.dir })
  const exported = await restarted.run('export', 'm', join(scratch(), 'out'))
  expect(exported.stderr).toMatch(/cannot be loaded.*\[damaged\]/s)
})
