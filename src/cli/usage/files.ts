import type { Command, Option } from 'commander'
import { parseSize } from '../../daemon/setup/units.js'
import { define, notEmpty, oneOf, option, repeated, step } from './define.js'

export const readingOptions = (): Option[] => [
  option('--key <KEY>', 'where the weights are in a training checkpoint, such as ema', notEmpty),
  option('--keep-prefixes', 'keep "module.", "_orig_mod." and the like in names'),
  option('--include <PATTERN>', 'also take these files, as in a .gitignore; repeatable', repeated),
  option('--exclude <PATTERN>', 'leave these files out; repeatable', repeated),
]

export const dtypeOptions = (): Option[] => [
  option('--dtype <DTYPE>', 'cast floats to bf16, f16 or f32', oneOf('BF16', 'F16', 'F32')),
  option('--keep-dtype <NAME>', 'tensors not to cast (* matches anything); repeatable', repeated),
]

export const writingOptions = (): Option[] => [
  option('--max-shard-size <SIZE>', 'for a folder: the most in one file (default: 5GB)', parseSize),
  option('--spfc-version <N>', 'for .spfc: 1 (f32, no names; default) or 2', (text) => Number(oneOf('1', '2')(text))),
]

export const OUT_FORMATS = 'OUT is a .safetensors file, a .spfc file, or else a model folder with its companion files.'

export function defineFileCommands(program: Command): void {
  program.commandsGroup('Files, with no daemon:')
  define(program, {
    syntax: 'inspect <PATH>',
    summary: "list a checkpoint's tensors",
    detail: 'PATH is a safetensors, PyTorch, DeepSpeed or SPFC file or folder.',
    options: [...readingOptions(), option('--checksum', 'read every byte, and print the checksum of the weights')],
    examples: [['inspect model.safetensors'], ['inspect run/last.ckpt --key ema']],
    load: async () => (await import('../commands/inspect.js')).inspect,
  }).setOptionValue('isLocal', true)
  define(program, {
    syntax: 'convert <IN> <OUT>',
    summary: 'write a checkpoint in another format',
    detail: OUT_FORMATS,
    options: [
      ...readingOptions(),
      ...dtypeOptions(),
      ...writingOptions(),
      option('--partial', 'take what is only a part of a model, such as one shard'),
      option('--model <NAME>', "the model that OUT names (for SPFC, by default OUT's own name)", notEmpty),
      option('--step <N>', 'the training step that OUT records', step),
    ],
    examples: [
      ['convert checkpoint.pt model.safetensors --dtype bf16'],
      ['convert model.safetensors sharded/ --max-shard-size 2GB'],
      ['convert model.safetensors update.spfc --model policy'],
    ],
    load: async () => (await import('../commands/write.js')).convert,
  })
  define(program, {
    syntax: 'diff <A> <B>',
    summary: 'compare two checkpoints or versions, bit by bit',
    detail: 'Each is a path, or MODEL@VERSION, which needs the daemon. MODEL@head is the live version.',
    options: [...readingOptions(), ...dtypeOptions(), option('--exit-code', 'exit with 1 if they differ')],
    examples: [
      ['diff step-100.pt step-101.pt'],
      ['diff policy@3 policy@head'],
      ['diff policy@head model/ --exit-code'],
    ],
    load: async () => (await import('../commands/diff.js')).diff,
  })
}
