import { Command } from 'commander'
import type { Context } from '../../../src/cli/context.js'
import { count } from '../../../src/cli/format.js'
import { option } from '../../../src/cli/usage/define.js'
import { formatDuration, parseTimeout } from '../../../src/daemon/setup/units.js'
import { quote, WeightSyncError } from '../../../src/errors.js'
import { MAX_SEED, runCommand, within } from '../command.js'
import type { Screen } from '../screen.js'
import { type Report, runSeed } from './run.js'

const SHOWN_VIOLATIONS = 10

interface Options {
  seed: number
  seeds?: [first: number, last: number]
  duration: number
  jobs: number
  dir?: string
}

function parseRange(text: string): Options['seeds'] {
  const [, first, last] = /^(\d+)-(\d+)$/.exec(text)?.map(Number) ?? []
  if (first <= last && last <= MAX_SEED) return [first, last]
  throw new WeightSyncError('bad_argument', `${quote(text)} is not a range of seeds, such as 1-20.`)
}

const command = new Command('npm run chaos --')
  .description(
    'Runs five real daemons on loopback under kills, pauses, cut and throttled links and damaged pieces, while two ' +
      'writers publish and readers read. Exits 0 if the recorded history keeps every promise and the nodes converge.',
  )
  .addOption(option('--seed <N>', 'chooses the faults', within(0, MAX_SEED)).default(1))
  .addOption(option('--seeds <A-B>', 'run each seed of a range', parseRange).conflicts('seed'))
  .addOption(option('--duration <T>', 'how long faults go on', parseTimeout).default(10_000, '10s'))
  .addOption(option('--jobs <N>', 'how many seeds run at once', within(1, 16)).default(1))
  .showHelpAfterError('See "npm run chaos -- --help".')

function linesOf({ seed, ok, violations, counts, settledMs, folder }: Report): string[] {
  const facts = [
    count(counts.faults, 'fault'),
    count(counts.damagedPieces, 'damaged piece'),
    count(counts.versions, 'version'),
    count(counts.forks, 'fork'),
    count(counts.reads, 'read'),
    ...(ok && settledMs !== null ? [`agreed ${formatDuration(settledMs)} after healing`] : []),
  ]
  const more = violations.length - SHOWN_VIOLATIONS
  return [
    `Seed ${seed} ${ok ? 'passed' : 'FAILED'}: ${facts.join(', ')}.`,
    ...violations.slice(0, SHOWN_VIOLATIONS).map((violation) => `  ${violation}`),
    ...(more > 0 ? [`  And ${more} more.`] : []),
    ...(folder ? [`  History, logs and data: ${folder}`] : []),
  ]
}

async function run(context: Context, screen: Screen, options: Options): Promise<boolean> {
  if (process.platform === 'win32') {
    throw new WeightSyncError('bad_argument', 'Chaos runs pause daemons with SIGSTOP, which Windows lacks. Use WSL.')
  }
  const [first, last] = options.seeds ?? [options.seed, options.seed]
  const total = last - first + 1
  const failed: number[] = []
  const { duration } = options
  screen.say(
    'starting',
    { first, last, duration },
    `Running ${count(total, 'seed')}, with ${formatDuration(duration)} of faults each.`,
  )
  let next = first
  const work = async (): Promise<void> => {
    while (next <= last) {
      const report = await runSeed(context, next++, options)
      if (!report.ok) failed.push(report.seed)
      screen.say('seed', report, ...linesOf(report))
    }
  }
  await Promise.all(Array.from({ length: options.jobs }, work))
  const passed = total - failed.length
  const ok = failed.length === 0
  screen.say(
    'result',
    { ok, passed, failed },
    `${passed} of ${total} passed.${ok ? '' : ` Failed: ${failed.join(', ')}.`}`,
  )
  return ok
}

await runCommand(command, run)
