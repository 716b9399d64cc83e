import type { Command } from 'commander'
import { parseDuration } from '../../daemon/setup/units.js'
import { define, oneOf, option, repeated } from './define.js'

const role = oneOf('reader', 'learner', 'writer')
const ROLES = 'reader (follows), learner (also contributes) or writer (also publishes); default reader'
const lifetime = (text: string): number | 'never' => (text.toLowerCase() === 'never' ? 'never' : parseDuration(text))

export function defineMeshCommands(program: Command): void {
  program.commandsGroup('The mesh:')
  define(program, {
    syntax: 'run',
    summary: "run this machine's node",
    detail:
      'The first start founds a mesh, unless it joins one. Settings are remembered in the data folder, so a restart ' +
      'needs no flags. Each flag can also be a variable: --max-disk is WEIGHTSYNC_MAX_DISK.',
    options: [
      option('--join <TICKET>', "join a mesh by a ticket, or by a member's address once this peer is allowed"),
      option('--join-file <FILE>', 'read the ticket from a file, which keeps it out of "ps"').conflicts('join'),
      option('--join-timeout <TIME>', 'how long a first join tries to reach a member (default: 30s)'),
      option('--via <PLACE>', 'look for members at a wss:// URL, or all addresses of HOST:PORT; repeatable', repeated),
      option('--proxy <URL>', 'an HTTP proxy for WebSockets and S3 (default: $HTTPS_PROXY, with $NO_PROXY)'),
      option(
        '--archive <DIR|URL>',
        'copy versions to a folder or s3://BUCKET/PREFIX, and follow it when no member can',
      ),
      option('--archive-timeout <TIME>', 'how long a writer that stops goes on copying (default: 10m)'),
      option('--ephemeral', 'have the others forget this node when it stops, or 5 minutes after it vanishes'),
      option('--listen <ADDRESS>', 'IP:PORT, a ws:// URL or a multiaddr; repeatable (default: port 7447)', repeated),
      option('--no-listen', 'only dial out'),
      option('--announce <ADDRESS>', 'the address by which others reach this node; repeatable', repeated),
      option('--tls-cert <FILE>', 'the certificate for listening on wss://, in PEM'),
      option('--tls-key <FILE>', 'its key'),
      option('--mdns', "find members' addresses on the local network"),
      option('--no-mdns', 'turn that off again'),
      option('--name <NAME>', "what other members call this node (default: the host's name)"),
      option('--channel <NAME>', 'serve the versions that are promoted to this channel, in place of the newest'),
      option('--min-clients <N>', 'ack and be ready only while so many local clients hold the version'),
      option('--model <NAME>', 'follow only this model; repeatable (default: all)', repeated),
      option('--seed <MODEL=PATH>', 'start a model from a checkpoint on this machine; repeatable', repeated),
      option('--mirror <DIR>', "keep DIR/MODEL as a loadable folder of each model's live version"),
      option('--mirror-keep <N>', 'replaced folders that the mirror keeps past ten minutes (default: 1)'),
      option('--on-version <COMMAND>', 'run a shell command after each switch, with WEIGHTSYNC_VERSION_* set'),
      option('--reload <COMMAND>', 'like --on-version, but ack and be ready only once it has succeeded'),
      option('--engine <KIND=URL>', 'keep a vllm, vllm-plugin or sglang server at the version; repeatable', repeated),
      option('--readers <DIR>', 'give read-only access to the users who can enter this folder'),
      option('--http <[HOST:]PORT>', 'serve a status page, /metrics, /healthz and /readyz (default host: loopback)'),
      option('--max-memory <SIZE>', "memory for weights (default: 3/4 of the machine's)"),
      option('--max-disk <SIZE>', 'disk for history (default: 6 times the models, at least 1GiB)'),
      option('--max-frame <SIZE>', 'the largest push that is accepted (default: 256MiB)'),
      option('--max-uploads <N>', 'pieces sent at once (default: 8)'),
      option('--max-upload-rate <RATE>', 'such as 50MiB/s or 400Mbit (default: none)'),
      option('--lock-timeout <TIME>', 'how long an update waits for readers before it reports "pending" (default: 5s)'),
      option('--threads <N>', 'threads that encode, decode and hash (default: one a core)'),
      option('--log-level <LEVEL>', 'debug, info, warn or error (default: info)'),
      option('--forget <SETTING>', 'clear a remembered setting, such as mirror or port, or all; repeatable', repeated),
    ],
    examples: [
      ['run', 'found a mesh, or start again as before'],
      ['run --join-file ticket.txt --mirror /srv/models --http 9447', 'follow a mesh, and keep its models as files'],
      ['run --join-file reader.ticket --via weights.example:7447', 'join whoever is there, now or later'],
      ['run --listen ws://127.0.0.1:7448 --announce wss://weights.example/mesh', 'behind nginx or an ingress'],
      ['run --join-file reader.ticket --archive s3://models/prod', 'start from a bucket if no member is online'],
      ['run --join-file ticket.txt --seed policy=/srv/hub/base', 'fetch only what that checkpoint lacks'],
      ['run --model policy --mirror /srv/models --engine vllm=http://127.0.0.1:8000', 'keep a vLLM server current'],
      ['run --forget mirror', 'stop mirroring'],
    ],
    load: async () => (await import('../commands/run.js')).run,
  })
  define(program, {
    syntax: 'init <DIR>',
    summary: 'make a mesh and its tickets, with no daemon',
    detail:
      "It writes DIR/owner, the owner's data folder, and a ticket for each role. The tickets name no address, so use " +
      'them with "run --via". Their holders form the mesh whether or not the owner runs.',
    options: [option('--expires <TIME>', 'how long the tickets admit, such as 7d (default: never)', lifetime)],
    examples: [['init mesh'], ['init mesh --expires 30d']],
    load: async () => (await import('../commands/init.js')).init,
  })
  define(program, {
    syntax: 'status',
    summary: "show this node's models, members and problems",
    examples: [['status'], ['status --json | jq .models']],
    load: async () => (await import('../commands/status.js')).status,
  })
  define(program, {
    syntax: 'invite',
    summary: 'print a ticket by which others can join',
    detail: "Only the mesh's owner can. A ticket is a secret, and admits any number of nodes until it expires.",
    options: [
      option('--role <ROLE>', ROLES, role),
      option('--expires <TIME>', 'such as 30m or 7d, or never (default: 24h)', lifetime),
    ],
    examples: [['invite > ticket.txt'], ['invite --role learner --expires 7d']],
    load: async () => (await import('../commands/members.js')).invite,
  })
  define(program, {
    syntax: 'allow <PEER>',
    summary: 'admit a peer by its id, or change its role',
    options: [option('--role <ROLE>', ROLES, role)],
    examples: [['allow 12D3KooW... --role writer', 'the peer prints its id with "weightsync id"']],
    load: async () => (await import('../commands/members.js')).allow,
  })
  define(program, {
    syntax: 'revoke <PEER|TICKET_ID>',
    summary: 'shut out a peer, or all who joined by a ticket',
    examples: [['revoke 12D3KooW...'], ['revoke "$(cat ticket.txt)"', 'a whole ticket works too']],
    load: async () => (await import('../commands/members.js')).revoke,
  })
  define(program, {
    syntax: 'forget [PEER]',
    summary: 'drop members that are offline, for the whole mesh',
    detail:
      'Any writer can. PEER is an id or a name. It shuts nobody out: one that runs again with a valid ticket is back.',
    options: [option('--offline <TIME>', 'all that have been offline for so long, in place of PEER', parseDuration)],
    examples: [['forget gpu-7'], ['forget --offline 1h']],
    load: async () => (await import('../commands/members.js')).forget,
  })
  define(program, {
    syntax: 'id',
    summary: "print this node's peer id",
    detail: 'It needs no daemon, and makes a key if the data folder has none.',
    examples: [['id'], ['id --dir pusher']],
    load: async () => (await import('../commands/members.js')).id,
  })
  program
    .command('testnet')
    .usage('[options]')
    .summary('run a demo mesh of real daemons on this machine')
    .description('Run a demo mesh of real daemons on this machine. "weightsync testnet --help" lists its options.')
    .helpOption(false)
    .allowUnknownOption()
    .allowExcessArguments()
    .action(async (_options, command: Command) => {
      const { dir, json } = program.opts()
      const args = [...(dir ? ['--dir', dir] : []), ...(json ? ['--json'] : []), ...command.args]
      await (await import('../commands/testnet.js')).testnet(args)
    })
}
