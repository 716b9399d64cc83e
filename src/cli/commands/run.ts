import { once } from 'node:events'
import { createLog, type Log, type LogLevel } from '../../daemon/log/log.js'
import { labelPeer, namesOf } from '../../daemon/log/peer-names.js'
import { steadyHeap } from '../../daemon/setup/heap.js'
import type { TypedSettings } from '../../daemon/setup/settings.js'
import { parseSwitch } from '../../daemon/setup/units.js'
import { quote, toWeightSyncError } from '../../errors.js'
import type { NodeStatus } from '../../node/api.js'
import type { Context } from '../context.js'
import { table } from '../format.js'
import { exitCodeOf } from '../output.js'
import { type RunFlags, resolveRunSettings } from '../run-settings.js'

/** How long the process lingers for a log that nobody reads, or for what a hook left running. */
const LINGER_MS = 500

function logTo(stream: NodeJS.WriteStream, level: LogLevel, json: boolean): Log {
  return createLog(stream, { level, json: json || !stream.isTTY, colour: stream.isTTY && stream.hasColors() })
}

function asFlags(settings: TypedSettings): string {
  const word = (text: string): string => (/^[\w./:@=-]+$/.test(text) ? text : quote(text))
  const flags = Object.entries(settings).flatMap(([name, value]) => {
    if (name === 'mdns' || name === 'ephemeral') return parseSwitch(String(value)) ? [`--${name}`] : []
    if (name === 'listen' && value.length === 0) return ['--no-listen']
    return name === 'port' ? [] : [value].flat().map((item) => `--${name} ${word(item)}`)
  })
  return flags.join(' ')
}

function banner(node: NodeStatus, dir: string, http: string | undefined): string[] {
  const addresses = node.addresses.map((address) => address.replace(/\/p2p\/\w+$/, ''))
  const listed = addresses.length > 0 ? addresses : ['none: this node only dials out']
  return table([
    ...(node.name ? [['Name', node.name]] : []),
    ['Peer', node.peer],
    ...(node.channel ? [['Channel', node.channel]] : []),
    ['Folder', dir],
    ...listed.map((address, at) => [at === 0 ? 'Addresses' : '', address]),
    ...(http ? [['Status page', http]] : []),
  ]).map((line) => `  ${line}`)
}

export async function run({ dir, out, signal }: Context, flags: RunFlags): Promise<void> {
  const { remembered, warnings, json, ...options } = await resolveRunSettings(dir, flags)
  const level = options.settings['log-level'] ?? 'info'
  // Until the node is ready the log goes to stderr, so that `ready` is the first line on stdout.
  let write = logTo(process.stderr, level, json)
  const log: Log = (...entry) => write(...entry)
  for (const warning of warnings) log('warn', 'settings', warning)
  if (remembered.proxy) remembered.proxy = new URL(options.settings.proxy as string).origin
  const recalled = asFlags(remembered)
  if (recalled) log('info', 'settings', `Remembered from before: ${recalled}`, { remembered })
  if (options.join) log('info', 'joining', 'Joining the mesh.')

  const fail = (thrown: unknown): void => {
    const error = toWeightSyncError(thrown)
    log('error', 'failed', `${error.message} [${error.code}]`, { code: error.code, retryable: error.retryable })
    process.exitCode = exitCodeOf(error)
  }
  steadyHeap()
  const { startDaemon } = await import('../../daemon/daemon.js')
  const daemon = await startDaemon({ ...options, dir, log, signal }).catch((thrown) => {
    if (!signal.aborted) fail(thrown)
  })
  if (daemon) {
    const { node, http } = daemon
    const status = node.status()
    const { peer, name, channel, addresses, mesh, role } = status
    const place =
      peer === mesh ? 'the owner of its mesh' : `a ${role} in the mesh of ${labelPeer(mesh, namesOf(status))}`
    const fields = { peer, name, channel, addresses, mesh, role, dir, http, pid: process.pid }
    logTo(process.stdout, 'info', json)('info', 'ready', `Ready, as ${place}.`, fields)
    if (!json && process.stdout.isTTY) out.result(undefined, banner(status, dir, http))
    write = logTo(process.stdout, level, json)

    // A node that only dials out may have no handle open between its attempts.
    const alive = setInterval(() => {}, 2 ** 30)
    const ends = [signal, node.folderLost ?? []].flat()
    if (!ends.some(({ aborted }) => aborted)) await Promise.race(ends.map((end) => once(end, 'abort')))
    clearInterval(alive)
    await daemon.stop().catch(fail)
    if (node.folderLost?.aborted) fail(node.folderLost.reason)
  }
  if (signal.aborted) log('info', 'stopped', signal.reason.message)
  setTimeout(() => process.exit(), LINGER_MS).unref()
}
