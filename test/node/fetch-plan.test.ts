import { expect, test } from 'vitest'
import { idOf } from '../../src/history/records/record.js'
import { fetchPlans } from '../../src/node/follow/fetch-plan.js'

/** A whole version of 1,000 bytes, then deltas of 200, and a snapshot of version 8. */
const lineage = []
for (let seq = 1; seq <= 9; seq++) {
  const pieces = [{ hash: `piece${seq}`, size: seq === 1 ? 1000 : 200 }]
  const parent = seq === 1 ? null : idOf(lineage.at(-1))
  lineage.push({
    seq,
    parent,
    modelBytes: 1000,
    layout: { hash: 'layout', size: 1 },
    files: [],
    delta: parent && {},
    pieces,
  })
}
const snapshots = [{ version: { seq: 8, id: idOf(lineage[7]) }, pieces: [{ hash: 'snapshot', size: 1000 }] }]

function plan({ liveSeq, held = [], gone = [] }) {
  const live = liveSeq && idOf(lineage[liveSeq - 1])
  const [chosen] = fetchPlans({
    lineage,
    live,
    snapshots,
    missing: (some) => some.filter(({ hash }) => !held.includes(hash)),
    gone: new Set(gone),
  })
  return chosen && [chosen.base?.seq, chosen.deltas.length]
}

test('a follower takes the cheaper of the missing deltas and a snapshot', () => {
  expect(plan({ liveSeq: 6 })).toEqual([undefined, 3])
  expect(plan({ liveSeq: 1 })).toEqual([8, 1])
  expect(plan({})).toEqual([8, 1])
})

test('pieces that are stored already cost nothing', () => {
  expect(plan({ held: lineage.slice(0, 7).map(({ seq }) => `piece${seq}`) })).toEqual([1, 8])
})

test('a piece that is gone rules out every way through it', () => {
  expect(plan({ liveSeq: 6, gone: ['piece7'] })).toEqual([8, 1])
  expect(plan({ gone: ['snapshot'] })).toEqual([1, 8])
  expect(plan({ liveSeq: 8, gone: ['piece9'] })).toBeUndefined()
})
