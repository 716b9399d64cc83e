import { type Command, InvalidArgumentError, type Option } from 'commander'
import { parseCount, parseDuration, parseTimeout } from '../../daemon/setup/units.js'
import { define, notEmpty, oneOf, option, repeated, step } from './define.js'
import { dtypeOptions, readingOptions } from './files.js'

const commaList = (text: string, previous: string[] = []): string[] => [
  ...previous,
  ...text.split(/[\s,]+/).filter(Boolean),
]

/** `none` empties the list. */
const policyList = (text: string, previous: string[] = []): string[] =>
  text === 'none' ? [] : [...previous, ...text.split(',').map((item) => notEmpty(item.trim()))]

function decimal(text: string): number {
  if (/^(\d+\.?\d*|\.\d+)(e[+-]?\d+)?$/i.test(text) && Number.isFinite(Number(text))) return Number(text)
  throw new InvalidArgumentError('It must be a number, such as 0.5 or 640.')
}

function metadataPair(text: string, previous: Record<string, string> = {}): Record<string, string> {
  const at = text.indexOf('=')
  if (at < 1) throw new InvalidArgumentError('It must be KEY=VALUE.')
  return { ...previous, [text.slice(0, at)]: text.slice(at + 1) }
}

function metricPair(text: string, previous: string[] = []): string[] {
  if (/^[^=]+=[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?$/i.test(text)) return [...previous, text]
  throw new InvalidArgumentError('It must be NAME=NUMBER, such as loss=1.83.')
}

export const waitOptions = (): Option[] => [
  option('--wait', "wait until the model's online followers have it"),
  option('--wait-for <N|NAME,...>', 'wait for this many followers, or for these, by name or peer id', commaList),
  option('--timeout <TIME>', 'then name the laggards and exit with 1 (default: 5m)', parseTimeout),
]

export const headOptions = (): Option[] => [
  ...waitOptions(),
  option('--expect <VERSION>', "fail unless this is the node's head; 0 expects none", notEmpty),
]

export function definePublishingCommands(program: Command): void {
  program.commandsGroup('New versions:')
  define(program, {
    syntax: 'publish <MODEL> <PATH>',
    summary: "make a checkpoint the model's next version",
    detail: "PATH is a model's folder, or a safetensors, PyTorch, SPFC, GGUF or ONNX file. What is left out is named.",
    options: [
      option('--step <N>', "the training step (default: the checkpoint's own)", step),
      option('--metadata <KEY=VALUE>', 'text to keep with the version; repeatable', metadataPair),
      option('--base <OTHER[@VERSION]>', 'a new model travels as its difference from this one', notEmpty),
      option('--resumes <VERSION>', 'the run went back to this version; 0 starts over', notEmpty).conflicts('watch'),
      ...headOptions(),
      option('--max-lag <N>', 'wait until the followers are within this many versions', (text) => parseCount(text, 0)),
      option('--dry-run', 'list the files that would go, and publish nothing').conflicts('watch'),
      option('--watch', 'keep running, and publish each new checkpoint under PATH').conflicts(['step', 'expect']),
      option('--settle <TIME>', 'with --watch: how long files must rest first (default: 2s)', parseTimeout),
      ...readingOptions(),
      ...dtypeOptions(),
      option('--partial', 'update the tensors that PATH has, and keep the rest'),
      option('--ignore <PREFIX>', "leave these names out of --partial's report; repeatable", repeated),
      option('--new-layout', "allow names, shapes or dtypes that differ from the head's").conflicts('partial'),
      option('--allow-non-finite', 'allow NaN or infinity in a tensor that had none'),
    ],
    examples: [
      ['publish policy model.safetensors --step 100 --wait'],
      ['publish policy runs/7 --watch --dtype bf16', 'follow a training run'],
      ['publish chat tuned/ --base llama@1', 'those who hold llama fetch only the difference'],
      ['publish policy head.pt --partial --ignore backbone.', 'update some of the tensors'],
    ],
    load: async () => (await import('../commands/publish.js')).publish,
  })
  define(program, {
    syntax: 'push <ADDRESS> <FILE>',
    summary: 'send one frame to one peer, and print its ack',
    detail:
      'An SPFC checkpoint or delta goes as it is, and any other checkpoint as SPFC 2. The sender must be a writer. ' +
      'With no daemon running, it uses the key in the data folder.',
    options: [option('--model <NAME>', 'the model to update (default: the one that FILE names)', notEmpty)],
    examples: [
      ['push /ip4/10.0.0.5/tcp/7447/p2p/12D3KooW... update.spfc'],
      ['push /ip4/10.0.0.5/tcp/7447/p2p/12D3KooW... model.safetensors --model policy'],
    ],
    load: async () => (await import('../commands/push.js')).push,
  })
  define(program, {
    syntax: 'contribute <MODEL> <PATH>',
    summary: 'offer trained weights to the next merge',
    options: [
      option('--base <VERSION>', 'required: the version that training began from', notEmpty).makeOptionMandatory(),
      option('--samples <N>', 'its weight in the merge (default: 1)', decimal),
      option('--metric <NAME=NUMBER>', 'a figure for the log, such as its loss; repeatable', metricPair),
      option('--wait', 'wait until it is merged or refused'),
      option('--timeout <TIME>', "how long to wait for a writer's ack, or for the merge", parseTimeout),
      ...readingOptions(),
      ...dtypeOptions(),
      option('--partial', 'PATH has only some of the tensors'),
    ],
    examples: [['contribute policy trained.safetensors --base 7 --samples 640 --wait']],
    load: async () => (await import('../commands/contribute.js')).contribute,
  })
  define(program, {
    syntax: 'round <MODEL>',
    summary: 'show the open round, or set the merge policy',
    detail: 'Options that are left out keep their values. The policy reaches every writer.',
    options: [
      option('--quorum <N>', 'learners that close a round, or all (those online)', (text) =>
        text === 'all' ? text : parseCount(text),
      ),
      option('--deadline <TIME>', 'from the first contribution to the close', parseDuration),
      option(
        '--strategy <NAME>',
        'contributor-mean, fedavg, median or trimmed-mean',
        oneOf('contributor-mean', 'fedavg', 'median', 'trimmed-mean'),
      ),
      option('--trim <SHARE>', 'what trimmed-mean cuts from each end, such as 0.2', decimal),
      option('--max-staleness <K>', 'accept a base up to K versions old', (text) => parseCount(text, 0)),
      option('--max-norm <X>', 'refuse a larger L2 movement, or none', (text) =>
        text === 'none' ? text : decimal(text),
      ),
      option('--exclude <NAME,...>', 'tensors that stay local (* matches anything), or none', policyList),
      option('--writers <PEER,...>', 'the order in which writers merge, or none', policyList),
      option('--takeover <TIME>', 'how much longer each writer waits than the one before', parseDuration),
      option('--minimum <N>', 'merge nothing with fewer learners, even at the deadline', (text) => parseCount(text)),
      option('--grace <TIME>', 'after the quorum, wait this long for the others', parseDuration),
      option('--stale-weight <X>', 'multiplies a weight for each version behind, such as 0.5', decimal),
      option('--top-k <SHARE>', 'lossy: send only the largest changes, such as 0.03, or none', (text) =>
        text === 'none' ? text : decimal(text),
      ),
      option('--top-k-decay <X>', 'multiplies what is left unsent in each round, such as 0.85', decimal),
      option('--outer-lr <X>', "the outer optimiser's rate; 1 is a plain merge", decimal),
      option('--outer-momentum <X>', 'its Nesterov momentum, such as 0.9', decimal),
      option('--outer-warmup <N>', 'the plain rounds that come first', (text) => parseCount(text, 0)),
      option('--buffers <NAME,...>', 'tensors that --top-k and --outer-lr leave alone, or none', policyList),
    ],
    examples: [
      ['round policy', 'who is still missing?'],
      ['round policy --quorum 3 --deadline 5m --strategy median'],
      ['round policy --top-k 0.03', 'about a hundredth of the bytes'],
      ['round policy --outer-lr 0.7 --outer-momentum 0.9 --outer-warmup 4', 'DiLoCo'],
      ["round policy --exclude '*.running_mean,*.running_var'"],
    ],
    load: async () => (await import('../commands/round.js')).round,
  })
}
