import { expect, test } from 'vitest'
import { MAX_MODEL_LABELS } from '../../../src/daemon/http/metrics.js'
import { joinNode, nudge, randomModel, startNode } from '../../support/nodes.js'
import { ODD_NAME, ODD_NAME_SHOWN, serve } from './serve.js'

test('versions, bytes, acks, lock time and store use are those of the node', async () => {
  const owner = await startNode()
  const follower = await joinNode(owner, 'writer')
  const http = await serve(follower)
  const tensors = randomModel(20_000)
  const first = await owner.model('policy').publish(tensors, { wait: true })
  const second = await owner.model('policy').publish(nudge(tensors, 1), { step: 2n ** 60n, wait: true })
  const ack = await owner.push(follower.addresses[0], Buffer.from('not weights'))
  expect(ack.code).toBe('bad_magic')

  const samples = await http.metrics()
  expect(samples).toMatchObject({
    [`info{mesh="${owner.peer}",role="writer"}`]: 1,
    ready: 1,
    'model_seq{model="policy"}': 2,
    'model_step{model="policy"}': 2 ** 60,
    'model_bytes{model="policy"}': 80_000,
    'model_lag_versions{model="policy"}': 0,
    'model_timestamp_seconds{model="policy"}': Date.parse(second.time) / 1000,
    'versions_total{model="policy",kind="publish"}': 2,
    'version_bytes_total{model="policy"}': first.bytes + second.bytes,
    'version_model_bytes_total{model="policy"}': 160_000,
    'lock_seconds_count{model="policy"}': 2,
    'acks_total{code="applied"}': 2,
    'acks_total{code="bad_magic"}': 1,
    'problems_total{code="bad_magic"}': 1,
    'members{role="writer",state="online"}': 1,
    'members{role="reader",state="online"}': 0,
    store_used_bytes: follower.status().disk.used,
    store_budget_bytes: follower.status().disk.budget,
  })
  expect(samples['fetched_bytes_total{model="policy"}']).toBeGreaterThan(second.bytes)
  expect(samples['stream_bytes_total{direction="received"}']).toBeGreaterThan(60_000)
  expect((await http.metrics())['versions_total{model="policy",kind="publish"}']).toBe(2)
})

test('a round is counted while open and once merged', async () => {
  const owner = await startNode()
  const learner = await joinNode(owner, 'learner')
  const http = await serve(owner)
  const model = owner.model('policy')
  const base = await model.publish(randomModel(), { wait: true })
  await model.setPolicy({ quorum: 2, deadline: 600_000 })
  await learner.model('policy').contribute(nudge(randomModel(), 1), { base })
  expect(await http.metrics()).toMatchObject({
    'round_contributions{model="policy"}': 1,
    'round_quorum{model="policy"}': 2,
    'rounds_total{model="policy"}': 0,
  })
  expect((await http.get('/')).text).toContain('Open round: 1 of 2 learners')

  await model.contribute(nudge(randomModel(), 2), { base, wait: true })
  expect(await http.metrics()).toMatchObject({
    'round_contributions{model="policy"}': 0,
    'rounds_total{model="policy"}': 1,
    'merged_contributions_total{model="policy"}': 2,
  })
})

test('labels are escaped, and bounded in number', async () => {
  const node = await startNode()
  const http = await serve(node)
  const names = [ODD_NAME, '__proto__', ...Array.from({ length: MAX_MODEL_LABELS }, (_, at) => `model-${at}`)]
  for (const name of names) await node.model(name).publish(randomModel(20))

  const { text, headers } = await http.get('metrics')
  expect(headers.get('content-type')).toContain('version=0.0.4')
  const wellFormed = /^(# (HELP|TYPE) .+|\w+(\{(\w+="([^"\\]|\\["\\n])*",?)+\})? \S+|)$/
  expect(text.split('\n').filter((line) => !wellFormed.test(line))).toEqual([])
  const samples = await http.metrics()
  expect(Object.keys(samples).filter((series) => series.startsWith('model_seq'))).toHaveLength(MAX_MODEL_LABELS)
  expect(samples).toMatchObject({
    models: names.length,
    [`model_seq{model=${JSON.stringify(ODD_NAME_SHOWN)}}`]: 1,
    'model_seq{model="__proto__"}': 1,
    'versions_total{model="",kind="publish"}': 2,
  })
  expect((await http.get('/')).text.match(/href="\?model=/g)).toHaveLength(names.length)
})
