import { expect, onTestFinished, test } from 'vitest'
import { html } from '../../../src/daemon/http/page/html.js'
import { contributionTable } from '../../../src/daemon/http/page/rounds.js'
import { ORDINARY_LAG_MS, troublesOf } from '../../../src/daemon/troubles.js'
import { ERROR_CODES } from '../../../src/errors.js'
import { createHostedNode } from '../../../src/node/create-node.js'
import { joinNode, nudge, randomModel, startNode } from '../../support/nodes.js'
import { ENGINE_FAILURE, memberOf, SOON, servingFleet } from './fleet.js'
import { serve } from './serve.js'

test('/readyz and the metrics explain a failing engine, a channel and a hold', async () => {
  const { trainer, canary, stable, held, engine } = await servingFleet()
  const [atTrainer, atCanary, atStable, atHeld] = await Promise.all(
    [trainer, canary, stable, held].map((node) => serve(node)),
  )
  expect(await atCanary.get('readyz')).toMatchObject({
    status: 503,
    text: `not ready\n"policy" is at version 12. not_serving: ${ENGINE_FAILURE}\n`,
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
  await expect.poll(() => troublesOf(trainer.status(), Date.now() + 60_000), SOON).toEqual([])
})

test('O8: a member with no version of a model that it follows is behind', async () => {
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
  expect(troublesOf(status, since)).toEqual([])
  expect(troublesOf(status, since + ORDINARY_LAG_MS)).toMatchObject([
    { what: `${waiting.peer} serves no version of "policy", and should be at version 3.` },
  ])

  const http = await serve(waiting)
  waiting.model('policy').attach()
  await waiting.model('policy').waitFor(3)
  expect((await http.get('readyz')).text).toContain('It needs 1 more local client (--min-clients).')
  expect(await http.metrics()).toMatchObject({ 'model_clients_lacking{model="policy"}': 1 })
})

test('O11: a misspelt --model is named, beside the models that there are', async () => {
  const owner = await startNode()
  await owner.model('policy').publish(randomModel())
  const http = await serve(await joinNode(owner, 'reader', { models: ['polcy'] }))
  await expect
    .poll(async () => (await http.get('readyz')).text, SOON)
    .toMatch(/^not ready\n"polcy" is named with --model, .* Other members have "policy"\.\n$/)
})

test('O12: every counter is there at 0 before its first event', async () => {
  const samples = await (await serve(await startNode({ models: ['policy'] }))).metrics()
  const series = [
    ...ERROR_CODES.flatMap((code) => [`acks_total{code="${code}"}`, `problems_total{code="${code}"}`]),
    ...['publish', 'merge', 'rollback'].map((kind) => `versions_total{model="policy",kind="${kind}"}`),
    'forks_total{model="policy"}',
    'lock_seconds_count{model="policy"}',
  ]
  expect(series.filter((name) => samples[name] !== 0)).toEqual([])
})

test('O5: an unrelated model that cannot be had leaves a follower ready', async () => {
  const owner = await startNode()
  const follower = await joinNode(owner, 'reader', { maxMemory: 2 ** 20 })
  const http = await serve(follower)
  await owner.model('policy').publish(randomModel(), { wait: true })
  await owner.model('large').publish(randomModel(2 ** 19))
  await expect.poll(() => follower.status().models.large?.problem?.code, SOON).toBe('over_budget')
  expect(follower.status().models.large).toMatchObject({ seq: 0, ready: false, required: false })
  expect(await http.get('readyz')).toMatchObject({ status: 200, text: 'ready\n' })
  expect(troublesOf(follower.status())).toMatchObject([{ model: 'large', isFault: true }])
})

test('O5: a follower is ready all through the transfer of an unrelated model, and then owes it', async () => {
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
  expect(troublesOf(owner.status())).toMatchObject([
    { code: 'not_found', alike: [expect.any(String), expect.any(String)] },
  ])
  expect(troublesOf(owner.status(), Date.now(), 'c')).toMatchObject([{ peer: member.peer, model: 'c' }])
  const { text } = await (await serve(owner)).get('/?model=<b>')
  expect(text).toContain('This node has no model &#34;&#60;b&#62;&#34;.')
})

test('contributions are listed by round with their staleness and metrics, whose names stay text', () => {
  const given = (learner, rest = {}) => ({ id: learner, learner, samples: 10, ...rest })
  const round = { contributions: [given('a', { staleness: 2, metrics: { loss: 0.1234, '<i>': 7 } })] }
  const history = [{ seq: 4, merge: { contributors: [given('b')] } }, { seq: 3 }]
  const markup = String(html`${contributionTable(round, history, new Map([['a', 'lab-a']]))}`)
  const rows = markup.split('<tr>').map((row) => row.replace(/(<[^>]+>| )+/g, ' ').trim())
  expect(rows.slice(2)).toEqual(['open lab-a …a 10 2 loss 0.123 , &#60;i&#62; 7', 'v4 …b 10 –'])
})
