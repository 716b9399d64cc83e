import { Command } from 'commander'
import type { Context } from '../../src/cli/context.js'
import { examples, oneOf, option } from '../../src/cli/usage/define.js'
import { WeightSyncError } from '../../src/errors.js'
import { MAX_SEED, runCommand, within } from './command.js'
import { FAULTS, FEDERATED_ROLES, type FederatedOptions, runFederated } from './federated.js'
import { keepRunning } from './keep.js'
import { Mesh } from './mesh.js'
import type { Screen } from './screen.js'
import { checkpointSeries, trainingSeries } from './series.js'
import { runSync, syncRoles } from './sync.js'

interface Options extends FederatedOptions {
  nodes: number
  checkpoints?: string[]
  federated?: boolean
  keep?: boolean
  dir?: string
}

const faultList = (text: string, previous: Options['faults'] = []): Options['faults'] => [
  ...previous,
  ...text.split(',').map(oneOf(...FAULTS)),
]

const command = new Command('weightsync testnet')
  .description(
    'Runs a mesh of real daemons on loopback. One node trains a small model and publishes each step. On the way a ' +
      "node is killed and restarted, and a damaged frame is sent. Exits 0 if every node ends with the trainer's bytes.",
  )
  .addOption(option('--nodes <N>', 'how many daemons, from 2 to 32', within(2, 32)).default(5))
  .addOption(option('--checkpoints <PATH...>', 'publish these in turn, and train nothing'))
  .option('--keep', 'stay up at the end, and print commands to try')
  .addOption(
    option('--federated', 'train one classifier on five learners that each know four digits').conflicts('checkpoints'),
  )
  .addOption(
    option(
      '--strategy <NAME>',
      'with --federated: contributor-mean (default), fedavg, median (default with the huge fault) or trimmed-mean',
      oneOf('contributor-mean', 'fedavg', 'median', 'trimmed-mean'),
    ),
  )
  .addOption(option('--faults <LIST>', `with --federated: any of ${FAULTS.join(',')}, on one learner each`, faultList))
  .addOption(option('--seed <N>', 'of the data and the first weights', within(0, MAX_SEED)).default(1))
  .showHelpAfterError('See "weightsync testnet --help".')
  .addHelpText(
    'after',
    examples([
      ['testnet --nodes 8 --keep'],
      ['testnet --checkpoints run/step-*.safetensors', 'see what your own steps cost'],
      ['testnet --federated --faults kill,nan'],
      ['testnet --federated --faults huge --strategy median'],
    ]),
  )

async function run(context: Context, screen: Screen, options: Options): Promise<boolean> {
  const { federated, checkpoints, nodes } = options
  if (!federated && (options.strategy || options.faults)) {
    throw new WeightSyncError('bad_argument', '--strategy and --faults are about merge rounds. Add --federated.')
  }
  if (federated && nodes !== FEDERATED_ROLES.length + 1) {
    throw new WeightSyncError('bad_argument', '--federated shares its data among five nodes. Leave out --nodes.')
  }
  const series = checkpoints && (await checkpointSeries(context, checkpoints))
  const mesh = new Mesh(context, federated ? FEDERATED_ROLES : syncRoles(nodes), options.dir)
  try {
    const { folder } = mesh
    screen.say('starting', { nodes, folder }, `Starting ${nodes} daemons on 127.0.0.1, in ${folder}`)
    const passed = await (federated
      ? runFederated(mesh, screen, options)
      : runSync(mesh, screen, series ?? trainingSeries(options.seed)))
    if (options.keep) await keepRunning(mesh, screen)
    return passed
  } catch (error) {
    screen.settle()
    throw mesh.signal.aborted ? mesh.signal.reason : error
  } finally {
    await mesh.close()
  }
}

await runCommand(command, run)
