// What the testnet's and the chaos run's command lines share.
import { type Command, CommanderError } from 'commander'
import { type Context, createContext } from '../../src/cli/context.js'
import { exitCodeOf, reportError } from '../../src/cli/output.js'
import { notEmpty, option } from '../../src/cli/usage/define.js'
import { parseCount } from '../../src/daemon/setup/units.js'
import { quote, toWeightSyncError, WeightSyncError } from '../../src/errors.js'
import { Screen } from './screen.js'

export const MAX_SEED = 2 ** 32 - 1

export const within =
  (least: number, most: number) =>
  (text: string): number => {
    const value = /^\d+$/.test(text) ? parseCount(text, 0) : Number.NaN
    if (value >= least && value <= most) return value
    throw new WeightSyncError('bad_argument', `${quote(text)} is not a whole number from ${least} to ${most}.`)
  }

/** Parses the arguments and sets the exit code: 0 if `run` says that it passed, 2 for wrong usage, and else 1. */
export async function runCommand<Options>(
  command: Command,
  run: (context: Context, screen: Screen, options: Options) => Promise<boolean>,
): Promise<void> {
  for (const stream of [process.stdout, process.stderr]) stream.on('error', () => {})
  process.on('SIGHUP', () => process.emit('SIGTERM', 'SIGTERM'))
  command
    .addOption(option('--dir <DIR>', 'keep data, logs and exports in a new folder inside DIR', notEmpty))
    .option('--json', 'print an event a line, as JSON')
    .helpOption('-h, --help', 'show this help')
    .exitOverride()
  let context: Context | undefined
  try {
    const options = command.parse().opts()
    context = createContext(options)
    process.exitCode = (await run(context, new Screen(context.out.json), options as Options)) ? 0 : 1
  } catch (thrown) {
    if (thrown instanceof CommanderError) {
      process.exitCode = thrown.exitCode === 0 ? 0 : 2
      return
    }
    const error = toWeightSyncError(context?.signal.aborted ? context.signal.reason : thrown)
    reportError(error, context?.out.json ?? false)
    process.exitCode = exitCodeOf(error)
  }
}
