// A record of every type: those of test/fixtures/data-folder-1, and the rest signed by its owner.
import { cardBody, reportBody } from '../support/records.js'
import { storedValues } from './fixtures.js'
import { idOf, keyFromSeed, Signer } from './mesh-parsers.js'
import { placesIn } from './mutate-json.js'

const stored = storedValues(/folder\/(members|rules|models\/.*)$/)
const [{ mesh }] = storedValues(/folder\/membership$/)

export const MESH: string = mesh
export const OWNER_KEY = keyFromSeed(Buffer.from(storedValues(/folder\/key$/)[0].key, 'base64').subarray(4, 36))

/** The signed records within a value, innermost first. */
export function recordsIn(value: unknown) {
  return placesIn([value])
    .map(({ holder, key }) => holder[key])
    .filter((member) => typeof member?.signature === 'string')
    .reverse()
}

export async function sampleRecords() {
  const records = recordsIn(stored)
  const versions = records.filter(({ type }) => type === 'version').sort((a, b) => a.seq - b.seq)
  const version = versions.at(-1)
  const ref = { seq: version.seq, id: idOf(version) }
  const problem = { code: 'busy', message: 'Later.' }
  const position = {
    model: 'policy',
    head: ref,
    applied: ref,
    bytes: 9,
    held: false,
    promotion: 0,
    after: 0,
    snapshot: 1,
    problem: { ...problem, time: 1 },
  }
  const sign = (body) => new Signer(OWNER_KEY, MESH).sign(body)
  const retirement = { heads: [{ model: 'policy', ...ref }], open: false, records: [ref.id] }
  const rule = { counter: 1, model: 'policy', credential: null }
  const made = await Promise.all([
    sign(cardBody({ name: 'gpu-1', channel: 'stable' })),
    sign(reportBody({ positions: [position], lost: [{ peer: MESH, counter: 2 }] })),
    sign({ type: 'channel', ...rule, channel: 'stable', after: 0, promotions: [{ version: ref, by: MESH, time: 1 }] }),
    sign({ type: 'deletion', ...rule, last: ref, time: 1 }),
    sign({ type: 'receipt', model: 'policy', contribution: ref.id, attempt: 1, refusal: { ...problem, head: ref } }),
    sign({ type: 'roster', counter: 2, standings: [{ subject: ref.id, role: 'revoked', tags: ['a'], retirement }] }),
  ])
  const kinds = new Map(versions.map((record) => [`${record.kind} ${!record.delta} ${!record.step}`, record]))
  const others = records.filter(({ type }) => type !== 'version')
  return [...new Map([...kinds.values(), ...others, ...made].map((record) => [record.signature, record])).values()]
}
