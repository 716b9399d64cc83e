import { expect, test } from 'vitest'
import { checkHistory } from '../../../scripts/testnet/chaos/checks.js'

const version = (seq, id, step = seq) => ({ seq, id, step, author: 'writer' })
const [one, two] = [version(1, 'aa'), version(2, 'bb')]
const attempt = (step, how = 'publish') => ({
  type: 'attempt',
  node: 0,
  step,
  how,
  signer: 'writer',
  fingerprint: `f${step}`,
})
const outcome = (step, fields) => ({ type: 'outcome', node: 0, step, code: 'applied', refused: false, ...fields })
const on = (node, type, fields = {}) => ({ type, node, ...fields })
const read = (seen, fingerprint = `f${seen.step}`) => [on(2, 'reading'), on(2, 'read', { version: seen, fingerprint })]
const stored = (held, problems = []) => [
  on(2, 'killing'),
  on(2, 'stored', { version: held, problems }),
  on(2, 'started'),
]
const unread = (code) => [on(2, 'reading'), on(2, 'unread', { code, message: '' })]

/** The promises that break when `more` follows two sound versions. */
function broken(more, heads = [two, two]) {
  const start = [one, two].flatMap((each) => [
    attempt(each.step),
    outcome(each.step, { version: each }),
    on(2, 'applied', { version: each }),
    ...read(each),
  ])
  const entries = [...start, ...more, { type: 'settled', heads }].map((event, ms) => ({ ...event, ms }))
  return [...new Set(checkHistory(entries).map((text) => text.split(':')[0]))]
}

const rival = (id, author = 'writer') => on(1, 'applied', { version: { ...version(2, id, 3), author } })

test.each([
  ['nothing more', []],
  ['a call that a kill cut off', [attempt(3), on(0, 'killing'), outcome(3, { code: 'no_daemon' })]],
  ['a fork that lost', [attempt(3), outcome(3), rival('cc')]],
  ['a restart with nothing lost', [...stored(two), ...read(two)]],
  ['a restart on a damaged store', [on(2, 'damaged'), ...stored(null, ['bad']), ...unread('damaged'), ...read(one)]],
])('passes %s', (_, more) => expect(broken(more)).toEqual([]))

test.each([
  ['No silent drop', 'a call with no outcome', [attempt(3)]],
  ['No silent drop', 'an unnamed error', [attempt(3), outcome(3, { code: 'internal' })]],
  ['No silent drop', 'a running daemon that hangs up', [attempt(3), outcome(3, { code: 'no_daemon' })]],
  ['Whole versions', 'a refused update that went live', [attempt(3), outcome(3, { refused: true }), rival('cc')]],
  ['Whole versions', 'a damaged push that went live', [attempt(3, 'damaged'), outcome(3), rival('cc')]],
  ['Whole versions', 'a model that vanished', unread('not_found')],
  ['Whole versions', 'a read that fails on damage, with no restart', [on(2, 'damaged'), ...unread('damaged')]],
  ['Exact', "another version's bytes", read(two, 'f1')],
  ['Authentic', 'another signer', [attempt(3), outcome(3), rival('cc', 'stranger')]],
  ['Durable', 'a folder that lost a version', stored(one)],
  ['Durable', 'a folder that does not verify', stored(two, ['bad'])],
  ['Durable', 'a read that goes back', read(one)],
  ['Durable', 'going back on damage, with no restart', [on(2, 'damaged'), on(2, 'applied', { version: one })]],
  ['Convergent', 'the wrong winner of a fork', [attempt(3), outcome(3), rival('ab')]],
  ['Bounded', 'a budget overrun', [on(1, 'usage', { what: 'disk', used: 2, budget: 1 })]],
])('%s is broken by %s', (promise, _, more) => expect(broken(more)).toEqual([promise]))

test('Convergent is broken by heads that differ', () => {
  expect(broken([], [two, one])).toEqual(['Convergent'])
  expect(broken([], [two, null])).toEqual(['Convergent'])
})
