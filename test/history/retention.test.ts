import fc from 'fast-check'
import { expect, test } from 'vitest'
import { isStillSafe, planReclaim, planTrim, spareBytes } from '../../src/history/store/retention.js'

/** Each shape is a version: `back` picks its parent, and `delta` and `snapshot` list pieces by number. */
function build(shapes, sizeOf = (_piece) => 100) {
  const item = (what, seq, pieces, wanted = false) =>
    pieces && { key: `${what}/${seq}`, what, model: 'm', seq, hashes: pieces.map(String), needed: false, wanted }
  const versions = shapes.map(({ back = 1, delta, snapshot, wanted }, seq) => ({
    id: `v${seq}`,
    parent: seq === 0 ? null : `v${Math.max(0, seq - back)}`,
    age: shapes.length - 1 - seq,
    delta: seq === 0 ? undefined : item('delta', seq, delta, wanted),
    snapshot: item('snapshot', seq, snapshot, wanted),
  }))
  const routeOf = (version, gone = new Set()) => {
    if (version.snapshot && !gone.has(version.snapshot)) return [version.snapshot]
    const parent = versions.find(({ id }) => id === version.parent)
    const rest = version.delta && !gone.has(version.delta) && parent && routeOf(parent, gone)
    return rest ? [...rest, version.delta] : undefined
  }
  const kept = versions.filter((version, seq) => (shapes[seq].pinned || version.age === 0) && routeOf(version))
  for (const needed of kept.flatMap((version) => routeOf(version))) needed.needed = true
  const items = versions.flatMap(({ delta, snapshot }) => [delta, snapshot]).filter(Boolean)
  const pieces = new Map()
  for (const hash of items.flatMap(({ hashes }) => hashes))
    pieces.set(hash, { bytes: sizeOf(Number(hash)), claims: (pieces.get(hash)?.claims ?? 0) + 1 })
  const recoverable = (plan) => {
    const gone = new Set(plan.steps.flatMap((step) => step.items))
    return versions.filter((version) => routeOf(version, gone))
  }
  return { inventory: { versions, contributions: [], pieces }, items, kept, recoverable }
}

const sometimes = (arbitrary, inTen) =>
  fc.oneof({ arbitrary, weight: inTen }, { arbitrary: fc.constant(undefined), weight: 10 - inTen })
const pieceList = fc.array(fc.nat(40), { maxLength: 4 })
const stores = fc
  .array(
    fc.record({
      back: sometimes(fc.integer({ min: 2, max: 3 }), 1),
      delta: sometimes(pieceList, 9),
      snapshot: sometimes(pieceList, 3),
      pinned: sometimes(fc.constant(true), 1),
      wanted: sometimes(fc.constant(true), 1),
    }),
    { minLength: 1, maxLength: 25, size: 'max' },
  )
  .map((shapes) => build(shapes, (piece) => 1 + ((piece * 37) % 100)))
const forAll = (check) => fc.assert(fc.property(stores, fc.nat(2000), check), { seed: 3, numRuns: 400 })
const NOTHING = { steps: [] }

test('no plan takes what the head or a pin needs, nor a piece that something else still lists', () => {
  forAll(({ inventory, items, kept, recoverable }, amount) => {
    for (const plan of [planReclaim(inventory, amount), planTrim(inventory, 'm', amount % 20)]) {
      const taken = plan.steps.flatMap((step) => step.items)
      expect(taken.filter(({ needed }) => needed)).toEqual([])
      expect(new Set(taken).size).toBe(taken.length)
      expect(recoverable(plan)).toEqual(expect.arrayContaining(kept))
      const listed = new Set(items.filter((item) => !taken.includes(item)).flatMap(({ hashes }) => hashes))
      const removed = plan.steps.flatMap(({ hashes }) => hashes)
      expect(removed.toSorted()).toEqual([...inventory.pieces.keys()].filter((hash) => !listed.has(hash)).sort())
      expect(plan.freed).toBe(removed.reduce((sum, hash) => sum + inventory.pieces.get(hash).bytes, 0))
    }
  })
})

test('a plan frees what is asked or all that is spare, stops there, and leaves the inventory as it was', () => {
  forAll(({ inventory }, bytes) => {
    const before = structuredClone(inventory)
    const plan = planReclaim(inventory, bytes)
    expect(plan.freed).toBeGreaterThanOrEqual(Math.min(bytes, spareBytes(inventory)))
    expect(plan.freed).toBeLessThanOrEqual(spareBytes(inventory))
    if (plan.steps.length > 0) expect(plan.freed - plan.steps.at(-1).bytes).toBeLessThan(bytes)
    expect(inventory).toEqual(before)
  })
})

test('a plan counts exactly the versions that it loses', () => {
  forAll(({ inventory, recoverable }, bytes) => {
    const plan = planReclaim(inventory, bytes)
    const counted = plan.steps.reduce((sum, { versionsLost }) => sum + versionsLost, 0)
    expect(counted).toBe(recoverable(NOTHING).length - recoverable(plan).length)
  })
})

test('a plan is unsafe once any of its items has come into use', () => {
  forAll(({ inventory }, bytes) => {
    const plan = planReclaim(inventory, bytes)
    expect(isStillSafe(plan, inventory)).toBe(true)
    for (const item of plan.steps.flatMap((step) => step.items)) {
      item.needed = true
      expect(isStillSafe(plan, inventory)).toBe(false)
      item.needed = false
    }
  })
})

/** Ten versions, with snapshots at 0, 3, 6 and 9. */
const chain = (changes = {}) =>
  build(
    Array.from({ length: 10 }, (_, seq) => ({
      delta: [seq],
      snapshot: seq % 3 === 0 ? [100 + seq, 200 + seq, 300 + seq] : undefined,
      ...changes[seq],
    })),
  )
const keysOf = (plan) => plan.steps.flatMap(({ items }) => items.map(({ key }) => key))

test('orphans go first, then a snapshot that costs no version, then the oldest versions', () => {
  const { inventory, recoverable } = chain()
  inventory.pieces.set('orphan', { bytes: 50, claims: 0 })
  expect(planReclaim(inventory, 50).steps).toEqual([{ items: [], hashes: ['orphan'], bytes: 50, versionsLost: 0 }])
  expect(keysOf(planReclaim(inventory, 350))).toEqual(['snapshot/3'])
  expect(recoverable(planReclaim(inventory, 1200)).map(({ id }) => id)).toEqual(['v6', 'v7', 'v8', 'v9'])
})

test('what a peer is fetching goes last', () => {
  expect(keysOf(planReclaim(chain({ 3: { wanted: true } }).inventory, 300))).not.toContain('snapshot/3')
})

test('a piece that work in progress holds is never freed', () => {
  const { inventory } = chain()
  inventory.pieces.get('103').claims++
  expect(planReclaim(inventory, Infinity).steps.flatMap(({ hashes }) => hashes)).not.toContain('103')
})
