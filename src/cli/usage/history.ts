import type { Command, Option } from 'commander'
import { parseCount, parseSize } from '../../daemon/setup/units.js'
import { define, notEmpty, option } from './define.js'
import { OUT_FORMATS, readingOptions, writingOptions } from './files.js'
import { headOptions } from './publishing.js'

const VERSION = 'VERSION is a seq, the start of an id, a pin or a channel.'

const archiveOptions = (): Option[] => [
  option('--archive <DIR|URL>', 'read this archive, with no daemon', notEmpty),
  option('--join-file <FILE>', 'with --archive: a ticket of the mesh that you trust').conflicts(['join', 'mesh']),
  option('--join <TICKET>', 'the same, as text').conflicts('mesh'),
  option('--mesh <ID>', "the same, by the mesh's id", notEmpty),
  option('--proxy <URL>', 'an HTTP proxy for S3 (default: $HTTPS_PROXY)'),
]

export function defineHistoryCommands(program: Command): void {
  program.commandsGroup('History:')
  define(program, {
    syntax: 'log <MODEL>',
    summary: "list a model's versions, newest first",
    options: [option('-n, --limit <N>', 'how many (default: 50)', (text) => parseCount(text)), ...archiveOptions()],
    examples: [
      ['log policy'],
      ['log policy -n 1 --json'],
      ['log policy --archive /mnt/archive --join-file reader.ticket'],
    ],
    load: async () => (await import('../commands/history.js')).log,
  })
  define(program, {
    syntax: 'export <MODEL> <OUT>',
    summary: 'write a version to a file or a folder',
    detail: `${OUT_FORMATS} ${VERSION}`,
    options: [
      option('--at <VERSION>', 'a retained version (default: the live one)', notEmpty),
      ...writingOptions(),
      ...archiveOptions(),
    ],
    examples: [
      ['export policy policy.safetensors'],
      ['export policy policy-v3/ --at 3', 'a folder for from_pretrained'],
      ['export policy out/ --archive s3://models/prod --mesh 12D3KooW... --at stable', 'with no daemon'],
    ],
    load: async () => (await import('../commands/write.js')).exportVersion,
  })
  define(program, {
    syntax: 'rollback <MODEL> <VERSION>',
    summary: 'publish an earlier version again',
    detail: `The whole mesh follows. It does not stop a trainer, whose next publish replaces it. ${VERSION}`,
    options: headOptions(),
    examples: [['rollback policy 41 --wait'], ['rollback policy good --expect 57']],
    load: async () => (await import('../commands/history.js')).rollback,
  })
  define(program, {
    syntax: 'verify <MODEL|PATH>',
    summary: "replay a model's history, or check weights against an attestation",
    detail: 'It needs no daemon, and may run beside one. It exits with 1 if anything is wrong.',
    options: [
      option('--from <VERSION>', 'the first version to check (default: the oldest)', notEmpty),
      option('--to <VERSION>', 'the last version to check (default: the head)', notEmpty),
      option('--attest <FILE>', 'write a signed attestation of the last version', notEmpty),
      option('--against <FILE>', 'check the weights at PATH against this attestation', notEmpty).conflicts([
        'from',
        'to',
        'attest',
      ]),
      option('--max-memory <SIZE>', "past this, use temporary files (default: 3/4 of the machine's)", parseSize),
      option('--mesh <ID>', 'with --against: the mesh that you trust', notEmpty),
      ...readingOptions(),
    ],
    examples: [
      ['verify policy'],
      ['verify policy --to 41 --attest policy-41.json'],
      ['verify model.safetensors --against policy-41.json --mesh 12D3KooW...', 'on any machine'],
    ],
    load: async () => (await import('../commands/verify.js')).verify,
  })
  define(program, {
    syntax: 'pin <MODEL> <VERSION> <NAME>',
    summary: 'keep a version on this node, under a name',
    detail: VERSION,
    examples: [['pin policy 41 good']],
    load: async () => (await import('../commands/history.js')).pin,
  })
  define(program, {
    syntax: 'unpin <MODEL> <NAME>',
    summary: 'let a pinned version be reclaimed',
    examples: [['unpin policy good']],
    load: async () => (await import('../commands/history.js')).unpin,
  })
  define(program, {
    syntax: 'gc',
    summary: 'reclaim disk space from old versions',
    detail: 'The daemon does so by itself to stay within --max-disk. The head and pinned versions are never taken.',
    options: [
      option('--dry-run', 'only show the plan'),
      option('--target <SIZE>', 'shrink the store to this (default: its budget); 0 frees all it can', parseSize),
    ],
    examples: [['gc --target 2GiB --dry-run'], ['gc --target 0']],
    load: async () => (await import('../commands/history.js')).gc,
  })
}
