// What the definitions of all commands share. A command's own module is loaded only when it runs.
import { type Command, InvalidArgumentError, Option } from 'commander'
import { parseStep } from '../../checkpoints/checkpoint.js'
import { parseChoice } from '../../daemon/setup/units.js'
import { toWeightSyncError } from '../../errors.js'
import { type Context, createContext } from '../context.js'

/** Takes the context, the command's arguments in order, and then its options. */
type Action = (context: Context, ...args: never[]) => Promise<void>

export interface Definition {
  /** The name, then the arguments, as in `pin <MODEL> <VERSION> <NAME>`. */
  syntax: string
  summary: string
  /** Follows the summary in the command's own help. */
  detail?: string
  options?: Option[]
  examples: [command: string, comment?: string][]
  load(): Promise<Action>
}

/** `parse` gets the value so far too, for options that may be repeated. */
export function option<T>(flags: string, help: string, parse?: (text: string, previous: T) => T): Option {
  if (!parse) return new Option(flags, help)
  return new Option(flags, help).argParser<T>((text, previous) => {
    try {
      return parse(text, previous)
    } catch (error) {
      throw new InvalidArgumentError(toWeightSyncError(error).message.replace(/^".*" is not /, 'It must be '))
    }
  })
}

export const repeated = (text: string, previous: string[] | false = []): string[] => [...(previous || []), text]

export const oneOf =
  <T extends string>(...choices: T[]) =>
  (text: string): T =>
    parseChoice(text, choices)

export function notEmpty(text: string): string {
  if (text === '') throw new InvalidArgumentError('It must not be empty.')
  return text
}

export function step(text: string): bigint {
  const value = parseStep(text)
  if (value === undefined) throw new InvalidArgumentError('It must be a whole number from 0 to 2^64 - 1.')
  return value
}

export function addCommonOptions(command: Command): void {
  command
    .addOption(option('--dir <DIR>', "the node's data folder (default: $WEIGHTSYNC_DIR, or ~/.weightsync)", notEmpty))
    .option('--json', 'print JSON')
}

export function examples(lines: Definition['examples']): string {
  const text = lines.map(([command, comment]) => `${comment ? `  # ${comment}\n` : ''}  weightsync ${command}`)
  return `\nExamples:\n${text.join('\n')}`
}

export function define(program: Command, definition: Definition): Command {
  const [name, ...args] = definition.syntax.split(' ')
  const { summary, detail } = definition
  const command = program
    .command(name)
    .usage([...args.map((arg) => arg.replace(/^<(.*)>$/, '$1')), '[options]'].join(' '))
    .summary(summary)
    .description(`${summary[0].toUpperCase()}${summary.slice(1)}.${detail ? ` ${detail}` : ''}`)
    .showHelpAfterError(`See "weightsync ${name} --help".`)
    .addHelpText('after', examples(definition.examples))
  for (const arg of args) command.argument(arg, '', notEmpty)
  for (const each of definition.options ?? []) command.addOption(each)
  addCommonOptions(command)
  return command.action(async () => {
    const options = { ...program.opts(), ...command.opts() }
    const context = createContext(options)
    const action = await definition.load()
    await action(context, ...([...command.processedArgs, options] as never[]))
  })
}
