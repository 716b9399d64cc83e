// npm run simulate -- --seed N | --seeds A-B  [--jobs N] [--events N] [--json]
import { hash } from 'node:crypto'
import { availableParallelism } from 'node:os'
import { Command, InvalidArgumentError, Option } from 'commander'
import { runSeeds } from './pool.js'
import type { Outcome } from './simulate.js'

const MAX_SEEDS = 10_000_000

function wholeNumber(text: string): number {
  if (/^\d{1,15}$/.test(text)) return Number(text)
  throw new InvalidArgumentError('Give a whole number.')
}

function range(text: string): number[] {
  const [first, last] = /^(\d{1,15})-(\d{1,15})$/.exec(text)?.slice(1).map(Number) ?? []
  if (last >= first && last - first < MAX_SEEDS)
    return Array.from({ length: last - first + 1 }, (_, index) => first + index)
  throw new InvalidArgumentError('Give the first and the last, as in 1-200, and at most ten million.')
}

const options = new Command('npm run simulate --')
  .description('Runs real nodes in simulated worlds, and checks the promises. One seed always gives one trace.')
  .addOption(new Option('--seed <N>', 'one world').argParser(wholeNumber).conflicts('seeds'))
  .option('--seeds <A-B>', 'every world from A to B (default: 1-200)', range)
  .option('--jobs <N>', 'threads', wholeNumber, availableParallelism())
  .option('--events <N>', 'print the last N events of every run (default: 60, of a failure)', wholeNumber)
  .option('--json', 'end with one line of JSON')
  .parse()
  .opts<{ seed?: number; seeds?: number[]; jobs: number; events?: number; json?: boolean }>()

const seeds = options.seed === undefined ? (options.seeds ?? range('1-200')) : [options.seed]
let done = 0

function report({ seed, failure, events }: Outcome): true {
  const shown = events.slice(Math.max(0, events.length - (options.events ?? 60)))
  if (failure) console.log(`Seed ${seed} breaks the promise "${failure.promise}": ${failure.message}`)
  for (const line of shown) console.log(line)
  if (failure && shown.length > 0)
    console.log(`All ${events.length} events: npm run simulate -- --seed ${seed} --events ${events.length}\n`)
  if (++done % 500 === 0) console.error(`${done} of ${seeds.length} seeds`)
  return true
}

const began = performance.now()
const outcomes = await runSeeds(seeds, {
  jobs: Math.max(1, options.jobs),
  wantsEvents: Boolean(options.events),
  onOutcome: report,
})
const failures = outcomes.flatMap(({ seed, failure }) => (failure ? { seed, ...failure } : []))
const traces = outcomes.map(({ trace }) => trace)
const summary = {
  ok: failures.length === 0,
  trace: traces.length === 1 ? traces[0] : hash('sha256', traces.join()).slice(0, 16),
  seeds: seeds.length,
  simulatedSeconds: outcomes.reduce((sum, { simulatedSeconds }) => sum + simulatedSeconds, 0),
  failures,
}
const took = `${summary.simulatedSeconds} simulated seconds in ${((performance.now() - began) / 1000).toFixed(1)} s`
console.log(
  options.json
    ? JSON.stringify(summary)
    : `${seeds.length - failures.length} of ${seeds.length} seeds pass, with trace ${summary.trace}: ${took}.`,
)
process.exitCode = summary.ok ? 0 : 1
