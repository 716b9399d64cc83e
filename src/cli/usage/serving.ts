import type { Command } from 'commander'
import { define, notEmpty, option } from './define.js'
import { waitOptions } from './publishing.js'

export function defineServingCommands(program: Command): void {
  program.commandsGroup('Serving:')
  define(program, {
    syntax: 'promote <MODEL> <CHANNEL>',
    summary: 'point a channel at a version, for the nodes that run with --channel',
    detail: 'It may go backwards. VERSION is a seq, the start of an id, a pin or another channel.',
    options: [
      option('--at <VERSION>', 'the version (default: the head)', notEmpty),
      ...waitOptions(),
      option('--clear', 'point it at nothing, so that its version can be reclaimed').conflicts([
        'at',
        'wait',
        'waitFor',
      ]),
    ],
    examples: [['promote policy stable --wait'], ['promote policy stable --at 41', 'take the fleet back']],
    load: async () => (await import('../commands/serving.js')).promote,
  })
  define(program, {
    syntax: 'hold <MODEL>',
    summary: 'keep this node at the version that it serves',
    examples: [['hold policy']],
    load: async () => (await import('../commands/serving.js')).hold,
  })
  define(program, {
    syntax: 'resume <MODEL>',
    summary: 'let this node move on after a hold',
    examples: [['resume policy']],
    load: async () => (await import('../commands/serving.js')).resume,
  })
  define(program, {
    syntax: 'delete <MODEL>',
    summary: 'retire a model from the whole mesh, and free its store and mirror',
    detail: 'It asks first. Only pinned versions stay.',
    options: [option('--yes', 'do not ask')],
    examples: [['delete old-policy']],
    load: async () => (await import('../commands/serving.js')).remove,
  })
}
