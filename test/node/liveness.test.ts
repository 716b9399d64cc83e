import { generateKeyPair } from '@libp2p/crypto/keys'
import { peerIdFromPrivateKey } from '@libp2p/peer-id'
import { expect, test } from 'vitest'
import { systemClock } from '../../src/clock.js'
import { Authority } from '../../src/history/records/authority.js'
import { Signer, sortBy } from '../../src/history/records/record.js'
import { Noticeboard } from '../../src/node/members/noticeboard.js'
import { MemoryLedger, MemoryPool } from '../../src/weights/memory/ledger.js'
import { startDaemon } from '../support/daemon.js'
import { startNode } from '../support/nodes.js'
import { message, rawPeer } from '../support/raw-peer.js'
import { cardBody, reportBody } from '../support/records.js'

const SOON = { timeout: 60_000 }
const HOUR = 3_600_000

/** The owner's noticeboard, with two members that are no neighbours of it and that report once an hour. */
async function noticeboardOfThree() {
  const keys = await Promise.all([0, 1, 2].map(() => generateKeyPair('Ed25519')))
  const mesh = peerIdFromPrivateKey(keys[0]).toString()
  const [owner, witness, far] = keys.map((key) => new Signer(key, mesh))
  const pool = new MemoryPool(new MemoryLedger(Infinity), 0)
  const noticeboard = new Noticeboard({
    clock: systemClock,
    peer: mesh,
    authority: new Authority(mesh),
    links: new Set(),
    pool,
  })
  const standings = sortBy([witness, far], ({ peer }) => peer).map(({ peer }) => ({
    subject: peer,
    role: 'reader',
    tags: [],
    retirement: null,
  }))
  await noticeboard.post(await owner.sign({ type: 'roster', counter: 1, standings }))
  const card = cardBody({ ephemeral: false })
  for (const member of [witness, far]) await noticeboard.post(await member.sign(card))
  const report = async (member, counter, { lost = [], age = 0 } = {}) =>
    noticeboard.post(await member.sign(reportBody({ counter, next: HOUR, lost })), { age })
  return {
    report: (counter) => report(far, counter),
    lose: (own, counter, age) => report(witness, own, { lost: [{ peer: far.peer, counter }], age }),
    isOnline: () => noticeboard.isOnline(noticeboard.members.get(far.peer)),
  }
}

test('a member that a neighbour has lost goes offline unless it reports again', async () => {
  const { report, lose, isOnline } = await noticeboardOfThree()
  await report(10)
  await lose(2, 10, HOUR / 2)
  expect(isOnline()).toBe(false)
  await lose(3, 10, 0)
  expect(isOnline()).toBe(false)
  await report(11)
  expect(isOnline()).toBe(true)
  await lose(4, 11, -HOUR)
  expect(isOnline()).toBe(true)
})

test('the word of a loss counts in either order, and only for the report that it names', async () => {
  const { report, lose, isOnline } = await noticeboardOfThree()
  await lose(2, 10, HOUR / 2)
  await report(10)
  expect(isOnline()).toBe(false)
  await report(11)
  for (const [own, counter] of [10, 12, 2 ** 50].entries()) {
    await lose(3 + own, counter, HOUR / 2)
    expect(isOnline()).toBe(true)
  }
})

test('a node names a killed neighbour in its report', async () => {
  const hub = await startNode()
  const victim = await startDaemon({ flags: ['--no-listen', '--join', await hub.invite()] })
  const asker = await rawPeer()
  await hub.allow(asker.peer)
  const { stream, reply } = await asker.open(hub)
  const reportOf = async (peer) => {
    stream.send(message(0x13, { keys: [`report/${peer}`] }))
    return JSON.parse((await reply()).payload.subarray(4)).notices[0]?.record
  }
  await expect.poll(() => reportOf(victim.ready.peer), SOON).toBeDefined()
  await victim.stop('SIGKILL')
  await expect.poll(async () => (await reportOf(hub.peer)).lost, SOON).toHaveLength(1)
  const { counter } = await reportOf(victim.ready.peer)
  expect((await reportOf(hub.peer)).lost).toEqual([{ peer: victim.ready.peer, counter }])
})
