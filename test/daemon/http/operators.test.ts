import { join } from 'node:path'
import { expect, onTestFinished, test } from 'vitest'
import { html } from '../../../src/daemon/http/page/html.js'
import { contributionTable } from '../../../src/daemon/http/page/rounds.js'
import { ORDINARY_LAG_MS, troublesOf } from '../../../src/daemon/troubles.js'
import { ERROR_CODES, WeightSyncError } from '../../../src/errors.js'
import { createHostedNode } from '../../../src/node/create-node.js'
import { encodeCheckpoint } from '../../../src/spfc.js'
import { LOOPBACK, saveModel, scratch, startDaemon } from '../../support/daemon.js'
import { f32, joinNode, nudge, randomModel, startNode } from '../../support/nodes.js'
import { ENGINE_FAILURE, memberOf, SOON, servingFleet } from './fleet.js'
import { serve } from './serve.js'

test('/readyz and the metrics explain a failing engine, a channel and a hold', async () => {
  const { trainer, canary, stable, held, engine } = await servingFleet()
  const [atTrainer, atCanary, atStable, atHeld] = await Promise.all(
    [trainer, canary, stable, held].map((node) => serve(node)),
  )
  expect(await atCanary.get('readyz')).toMatchObject({
    status: 503,
    text: `not ready\n"policy" could not be moved to version 12, and still serves version 1. not_serving: ${ENGINE_FAILURE}\n`,
  })
  await expect
    .poll(async () => (await atStable.get('readyz')).text, SOON)
    .toBe('ready\n"policy" is at version 8, on the channel "stable". The head is version 12.\n')
  expect((await atHeld.get('readyz')).text).toMatch(
    /^ready\n"policy" is on hold at version 1, until `weightsync resume`/,
  )
  expect(await atHeld.metrics()).toMatchObject({ 'model_on_hold{model="policy"}': 1, ready: 1 })
  expect(await atCanary.metrics()).toMatchObject({
    'node_info{name="canary-1",channel="canary"}': 1,
    'model_not_serving{model="policy"}': 1,
    'model_served_seq{model="policy"}': 1,
    'model_faulty{model="policy"}': 1,
    'model_head_seq{model="policy"}': 12,
  })
  expect(await atTrainer.metrics()).toMatchObject({
    'model_channel_seq{model="policy",channel="stable"}': 8,
    'model_channel_seq{model="policy",channel="canary"}': 12,
    'model_members_not_serving{model="policy"}': 1,
    'model_members_behind{model="policy"}': 1,
    'model_not_serving{model="policy"}': 0,
  })

  engine.holds(canary.model('policy').version)
  expect(await atCanary.metrics()).toMatchObject({ 'model_not_serving{model="policy"}': 0, ready: 1 })
  await expect.poll(() => troublesOf({ status: trainer.status(), activity: [] }, Date.now() + 60_000), SOON).toEqual([])
})

test('a member with no version of a model that it follows is behind', async () => {
  const owner = await startNode()
  const tensors = randomModel()
  for (const step of [1, 2, 3]) await owner.model('policy').publish(nudge(tensors, step))
  const other = await joinNode(owner, 'reader', { models: ['critic'] })
  const joinedAt = Date.now()
  const waiting = await createHostedNode({ join: await owner.invite(), minClients: 2 })
  onTestFinished(() => waiting.stop())
  await expect
    .poll(() => memberOf(owner, waiting).behind, SOON)
    .toMatchObject([{ model: 'policy', seq: 0, target: 3, lag: 3, isStored: true }])
  expect(memberOf(owner, other).behind).toEqual([])
  expect(await (await serve(owner)).metrics()).toMatchObject({ 'model_member_lag_versions{model="policy"}': 3 })

  const status = owner.status()
  const since = Date.parse(memberOf({ status: () => status }, waiting).behind[0].since)
  expect(since).toBeGreaterThan(joinedAt - 2000)
  expect(troublesOf({ status, activity: [] }, since)).toEqual([])
  expect(troublesOf({ status, activity: [] }, since + ORDINARY_LAG_MS)).toMatchObject([
    { what: `${waiting.peer} serves no version of "policy", and should be at version 3.` },
  ])

  const http = await serve(waiting)
  waiting.model('policy').attach()
  await waiting.model('policy').waitFor(3)
  expect((await http.get('readyz')).text).toContain('It needs 1 more local client (--min-clients).')
  expect(await http.metrics()).toMatchObject({ 'model_clients_lacking{model="policy"}': 1 })
})

test('a misspelt --model is named, beside the models that there are', async () => {
  const owner = await startNode()
  await owner.model('policy').publish(randomModel())
  const http = await serve(await joinNode(owner, 'reader', { models: ['polcy'] }))
  await expect
    .poll(async () => (await http.get('readyz')).text, SOON)
    .toMatch(/^not ready\n"polcy" is named with --model, .* Other members have "policy"\.\n$/)
})

test('every counter is there at 0 before its first event', async () => {
  const samples = await (await serve(await startNode({ models: ['policy'] }))).metrics()
  const series = [
    ...ERROR_CODES.flatMap((code) => [`acks_total{code="${code}"}`, `problems_total{code="${code}"}`]),
    ...['publish', 'merge', 'rollback'].map((kind) => `versions_total{model="policy",kind="${kind}"}`),
    'forks_total{model="policy"}',
    'lock_seconds_count{model="policy"}',
  ]
  expect(series.filter((name) => samples[name] !== 0)).toEqual([])
})

test('an unrelated model that cannot be had leaves a follower ready', async () => {
  const owner = await startNode()
  const follower = await joinNode(owner, 'reader', { maxMemory: 2 ** 20 })
  const http = await serve(follower)
  await owner.model('policy').publish(randomModel(), { wait: true })
  await owner.model('large').publish(randomModel(2 ** 19))
  await expect.poll(() => follower.status().models.large?.problem?.code, SOON).toBe('over_budget')
  expect(follower.status().models.large).toMatchObject({ seq: 0, ready: false, required: false })
  expect(await http.get('readyz')).toMatchObject({ status: 200, text: 'ready\n' })
  expect(troublesOf({ status: follower.status(), activity: [] })).toMatchObject([{ model: 'large', isFault: true }])
})

test('a follower is ready all through the transfer of an unrelated model, and then owes it', async () => {
  const owner = await startNode()
  const follower = await joinNode(owner)
  await owner.model('policy').publish(randomModel(), { wait: true })
  const seen = []
  follower.model('other').addEventListener('progress', () => seen.push(follower.status().ready))
  const version = await owner.model('other').publish(randomModel(500_000), { wait: true })
  expect(new Set(seen)).toEqual(new Set([true]))
  follower.model('other').attach().fails(version, ENGINE_FAILURE)
  expect(follower.status().ready).toBe(false)
})

test('one trouble with many models is told once, and each model can be asked about alone', async () => {
  const owner = await startNode()
  const member = await joinNode(owner, 'reader', { channel: 'stable' })
  for (const name of ['a', 'b', 'c']) await owner.model(name).publish(randomModel(20))
  await expect.poll(() => memberOf(owner, member).faults.length, SOON).toBe(3)
  expect(troublesOf({ status: owner.status(), activity: [] })).toMatchObject([
    { why: expect.stringMatching(/^not_found/), alike: [expect.any(String), expect.any(String)] },
  ])
  expect(troublesOf({ status: owner.status(), activity: [] }, Date.now(), 'c')).toMatchObject([
    { peer: member.peer, model: 'c' },
  ])
  const { text } = await (await serve(owner)).get('/?model=<b>')
  expect(text).toContain('This node has no model &#34;&#60;b&#62;&#34;.')
})

test('only the very same cause is told once', async () => {
  const owner = await startNode()
  const member = await joinNode(owner)
  for (const [name, cause] of Object.entries({ a: 'out of memory', b: 'no such file', c: 'out of memory' })) {
    const version = await owner.model(name).publish(randomModel(20), { wait: true })
    member.model(name).attach().fails(version, cause)
  }
  await expect.poll(() => memberOf(owner, member).faults.length, SOON).toBe(3)
  expect(troublesOf({ status: owner.status(), activity: [] })).toMatchObject([
    { model: 'a', alike: ['c'] },
    { model: 'b', alike: [], why: 'not_serving: no such file' },
  ])
})

test('a deletion is no fault, though members report the head for a while', async () => {
  const owner = await startNode()
  const nodes = [owner, await joinNode(owner), await joinNode(owner), await joinNode(owner)]
  const models = [...'abcdefgh'].map((name) => owner.model(name))
  for (const seed of [1, 2]) for (const model of models) await model.publish(randomModel(20, seed), { wait: true })
  for (const model of models) await model.delete()
  const left = () =>
    nodes.flatMap((node) => [node.status(), ...node.status().peers].flatMap(({ models }) => Object.keys(models)))
  await expect.poll(left, SOON).toEqual([])
  expect(nodes.flatMap((node) => node.status().problems)).toEqual([])
})

test('a flood of one refusal does not push out another', async () => {
  const node = await createHostedNode({})
  onTestFinished(() => node.stop())
  node.report(new WeightSyncError('non_finite', 'Rare.'), { model: 'a' })
  for (let at = 0; at < 200; at++) node.report(new WeightSyncError('non_finite', `Common ${at}.`), { model: 'b' })
  const messages = node.status().problems.map(({ message }) => message)
  expect([messages.length, messages[0], messages.at(-1)]).toEqual([50, 'Common 199.', 'Rare.'])
})

test('a push that is refused is listed with its model', async () => {
  const owner = await startNode()
  const writer = await joinNode(owner, 'writer')
  await owner.model('m').publish({ w: f32([1, 2]) })
  await writer.push(owner.addresses[0], encodeCheckpoint({ model: 'm', tensors: { w: f32([1]) } }))
  expect(owner.status().problems).toMatchObject([{ model: 'm', peer: writer.peer }])
})

test('a daemon lists refused publishes and contributions by model, in `status` and the page, after a restart too', async () => {
  const daemon = await startDaemon({ flags: [...LOOPBACK, '--http', '0'] })
  const save = (name, values) => saveModel(join(scratch(), `${name}.safetensors`), { w: f32(values) })
  const [good, short, broken] = await Promise.all([
    save('good', [1, 2]),
    save('short', [1]),
    save('nan', [1, Number.NaN]),
  ])
  await Promise.all(['a', 'b'].map((model) => daemon.json('publish', model, good)))
  await daemon.run('publish', 'a', short)
  for (const path of [short, broken]) await daemon.run('contribute', 'b', path, '--base', '1')
  const [round, status] = await Promise.all([daemon.run('round', 'b'), daemon.run('status')])
  expect(round.stdout).toMatch(/refused +non_finite: Tensor "w"/)
  expect(status.stdout).toMatch(/Needs attention:\n.*round of "b" was refused.\n +non_finite/)
  await daemon.stop()

  const again = await startDaemon({ dir: daemon.dir, flags: [] })
  const [a, b] = await Promise.all(
    ['a', 'b'].map(async (model) => (await fetch(`${again.ready.http}?model=${model}`)).text()),
  )
  const refusals = /A publish failed|A contribution failed|Refused contribution/g
  expect([a.match(refusals), b.match(refusals)]).toEqual([
    ['A publish failed'],
    ['Refused contribution', 'A contribution failed'],
  ])
  expect((await again.run('status')).stdout).toMatch(/: a: A publish failed: .*"w".*\[shape_mismatch\]/)
})

test('contributions are listed by round with their staleness and metrics, whose names stay text', () => {
  const given = (learner, rest = {}) => ({ id: learner, learner, samples: 10, ...rest })
  const round = { contributions: [given('a', { staleness: 2, metrics: { loss: 0.1234, '<i>': 7 } })] }
  const history = [{ seq: 4, merge: { contributors: [given('b')] } }, { seq: 3 }]
  const markup = String(html`${contributionTable(round, history, new Map([['a', 'lab-a']]))}`)
  const rows = markup.split('<tr>').map((row) => row.replace(/(<[^>]+>| )+/g, ' ').trim())
  expect(rows.slice(2)).toEqual(['open lab-a …a 10 2 loss 0.123 , &#60;i&#62; 7', 'v4 …b 10 –'])
})
