import fc from 'fast-check'
import { expect, test } from 'vitest'
import { rosterAfter, standingsUnder, withRoster } from '../../src/history/records/roster.js'

let decisions = 0
function decide(before, subject, role) {
  const standings = new Map(standingsUnder(before))
  standings.set(subject, {
    subject,
    role,
    retirement: null,
    tags: [...(standings.get(subject)?.tags ?? []), `tag${decisions++}`],
  })
  return rosterAfter(before, standings)
}
const heard = (rosters) => rosters.reduce((known, roster) => withRoster(known, roster) ?? known, [])
const rolesUnder = (rosters) =>
  Object.fromEntries([...standingsUnder(heard(rosters))].map(([peer, { role }]) => [peer, role]))

test('of two decisions made unaware of each other the less trusting stands, and a later one undoes it', () => {
  const start = decide([], 'a', 'writer')
  const revoked = decide([start], 'a', 'revoked')
  const stale = decide([decide([start], 'b', 'reader')], 'a', 'learner')
  expect(rolesUnder([revoked, stale])).toEqual({ a: 'revoked', b: 'reader' })
  const pardon = decide(heard([revoked, stale]), 'a', 'reader')
  expect(heard([revoked, pardon, stale])).toEqual([pardon])
  expect(rolesUnder([pardon])).toEqual({ a: 'reader', b: 'reader' })
})

test('members that hear the same rosters in any order agree', () => {
  const step = fc.tuple(fc.nat(), fc.constantFrom('a', 'b'), fc.constantFrom('reader', 'writer', 'revoked'))
  const property = fc.property(fc.array(step, { maxLength: 8 }), (steps) => {
    const rosters = [decide([], 'a', 'writer')]
    for (const [backup, subject, role] of steps) rosters.push(decide([rosters[backup % rosters.length]], subject, role))
    expect(rolesUnder(rosters.toReversed())).toEqual(rolesUnder(rosters))
  })
  fc.assert(property, { seed: 1, numRuns: 500 })
})

test('a writer that loses the role to a decision made unaware of it keeps its past', () => {
  const start = decide([], 'a', 'reader')
  const standings = standingsUnder(heard([decide([start], 'a', 'writer'), decide([start], 'a', 'learner')]))
  expect(standings.get('a')).toMatchObject({ role: 'learner', retirement: { open: true } })
})
