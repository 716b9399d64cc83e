import { readFileSync } from 'node:fs'
import { Command, CommanderError } from 'commander'
import { holdsTicket, redact } from '../daemon/log/redact.js'
import { printable, toWeightSyncError, WeightSyncError } from '../errors.js'
import { exitCodeOf, reportError } from './output.js'
import { addCommonOptions, examples } from './usage/define.js'
import { defineFileCommands } from './usage/files.js'
import { defineHistoryCommands } from './usage/history.js'
import { defineMeshCommands } from './usage/mesh.js'
import { definePublishingCommands } from './usage/publishing.js'
import { defineServingCommands } from './usage/serving.js'

function createProgram(): Command {
  const { version } = JSON.parse(readFileSync(new URL('../../../package.json', import.meta.url), 'utf8'))
  const program = new Command('weightsync')
    .description("Keeps a model's weights identical across processes and machines, peer to peer.")
    .version(version, '-V, --version', 'print the release')
    .helpOption('-h, --help', 'show this help')
    .helpCommand(false)
    .enablePositionalOptions()
    .exitOverride()
    .configureHelp({ subcommandTerm: (command) => `${command.name()} ${command.usage().replace(/ ?\[options]/, '')}` })
    .configureOutput({
      outputError: (text, write) => write(redact(text.split('\n').map(printable).join('\n'))),
    })
  addCommonOptions(program)
  defineMeshCommands(program)
  definePublishingCommands(program)
  defineServingCommands(program)
  defineHistoryCommands(program)
  defineFileCommands(program)
  program.commandsGroup('Help:').helpCommand('help [COMMAND]', "show a command's options and examples")
  return program.addHelpText(
    'after',
    examples([
      ['testnet', 'see five nodes keep a model in step'],
      ['run', 'found a mesh, and leave it running'],
      ['publish policy model.safetensors', 'in another terminal'],
      ['invite', 'print a ticket for another machine'],
      ['run --join TICKET --mirror models', 'there: keep models/policy current'],
    ]),
  )
}

/** A ticket anywhere else would be taken for a name or a path, and end up in a file, a log or the whole mesh. */
function checkTickets(args: string[], command: string | undefined): void {
  const expected = (arg: string, at: number): boolean =>
    command === 'revoke'
      ? args[at - 1] !== '--dir' && !arg.startsWith('-')
      : args[at - 1] === '--join' || arg.startsWith('--join=')
  if (args.every((arg, at) => !holdsTicket(arg) || expected(arg, at))) return
  throw new WeightSyncError('bad_argument', 'A ticket does not belong there. Use "weightsync run --join TICKET".')
}

/** Returns the exit code: 0 done, 1 failed or refused, 2 wrong usage. */
export async function runProgram(args: string[]): Promise<number> {
  const command = args.find((arg, at) => !arg.startsWith('-') && args[at - 1] !== '--dir')
  // The first line that `run` prints on stdout is `ready`, or there is none.
  const json = args.includes('--json') && command !== 'run'
  try {
    checkTickets(args, command)
    await createProgram().parseAsync(args, { from: 'user' })
    return Number(process.exitCode ?? 0)
  } catch (thrown) {
    if (thrown instanceof CommanderError) return thrown.exitCode === 0 ? 0 : 2
    const error = toWeightSyncError(thrown)
    reportError(error, json)
    return exitCodeOf(error)
  }
}
