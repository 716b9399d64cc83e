// node dist/scripts/simulate/put-back.js [--jobs N] [FAULT...]: each known fault must be caught within 500 seeds.
import { availableParallelism } from 'node:os'
import { parseArgs } from 'node:util'
import { KNOWN_FAULTS } from './known-faults.js'
import { runSeeds } from './pool.js'

const SEEDS = Array.from({ length: 500 }, (_, index) => index + 1)

const { values, positionals } = parseArgs({ allowPositionals: true, options: { jobs: { type: 'string' } } })
for (const name of positionals.length > 0 ? positionals : Object.keys(KNOWN_FAULTS)) {
  if (!Object.hasOwn(KNOWN_FAULTS, name))
    throw new Error(`The known faults are ${Object.keys(KNOWN_FAULTS).join(', ')}.`)
  const jobs = Number(values.jobs) || availableParallelism()
  const { seed, failure } =
    (await runSeeds(SEEDS, { jobs, fault: name, onOutcome: ({ ok }) => ok })).find(({ ok }) => !ok) ?? {}
  console.log(
    `${name}: ${failure ? `caught by seed ${seed}, "${failure.promise}": ${failure.message.slice(0, 240)}` : 'NOT CAUGHT'}`,
  )
  if (!failure) process.exitCode = 1
}
