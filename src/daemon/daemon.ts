import { mkdir, readFile } from 'node:fs/promises'
import { hostname } from 'node:os'
import { about } from '../checkpoints/refusals.js'
import { quote, WeightSyncError } from '../errors.js'
import { createHostedNode } from '../node/create-node.js'
import type { HostedNode } from '../node/daemon-api.js'
import { isNodeName } from '../node/members/names.js'
import { defaultThreads } from '../node/runtime/thread-pool.js'
import { Deliveries } from '../node/sinks/deliveries.js'
import { prepareReadersFolder } from './control/read-only.js'
import { type ControlOptions, startControl } from './control/server.js'
import type { Log } from './log/log.js'
import { logNodeEvents } from './log/node-log.js'
import { ProblemLog } from './log/problem-log.js'
import { keepRecent } from './log/recent-file.js'
import { Observer } from './observer.js'
import { startListening } from './setup/ports.js'
import { FileSeed } from './setup/seeds.js'
import { type Settings, saveSettings, type TypedSettings } from './setup/settings.js'
import { checkEngines } from './sinks/engines/engines.js'
import { createReaders } from './sinks/readers.js'

export interface DaemonOptions {
  dir: string
  settings: Settings
  /** The same settings as they were typed, to remember once everything has started. */
  typed: TypedSettings
  join?: string
  joinTimeout?: number
  log: Log
  /** Stops the start. */
  signal: AbortSignal
}

export interface Daemon {
  node: HostedNode
  /** The status page's URL. */
  http?: string
  stop(): Promise<void>
}

async function serveHttp(
  node: HostedNode,
  at: { host: string; port: number },
  observer: Observer,
): Promise<{ url: string; close(): Promise<void> }> {
  const { startHttp } = await import('./http/server.js')
  return startHttp(node, at, observer).catch((cause) => {
    if (cause?.syscall === undefined) throw cause
    const message = `Cannot serve HTTP there (${cause.message}). Give --http another address, or use --forget http.`
    throw new WeightSyncError('cannot_listen', message, { cause })
  })
}

/** If it fails, nothing is left running and no setting is remembered. */
export async function startDaemon(options: DaemonOptions): Promise<Daemon> {
  const { dir, settings, typed, join, joinTimeout, log, signal } = options
  const { mirror, readers } = settings
  checkEngines(settings)
  const seeds = new Map([...(settings.seed ?? [])].map(([model, path]) => [model, new FileSeed(model, path, log)]))
  const [cert, key] = await Promise.all(
    [settings['tls-cert'], settings['tls-key']].map((path) => (path ? about(path, () => readFile(path)) : '')),
  )
  const stops: (() => unknown)[] = []
  let running: HostedNode | undefined
  async function stop(): Promise<void> {
    running?.daemonStopping()
    const last = stops.pop()
    if (!last) return
    try {
      await last()
    } finally {
      await stop()
    }
  }

  try {
    const listening = await startListening(settings, (listen) =>
      createHostedNode({
        isDaemon: true,
        awaitsDaemon: true,
        dir,
        listen,
        join,
        joinTimeout,
        signal,
        announce: settings.announce?.length ? settings.announce : undefined,
        via: settings.via,
        proxy: settings.proxy,
        archive: settings.archive,
        archiveTimeout: settings['archive-timeout'],
        tls: { cert, key },
        ephemeral: settings.ephemeral,
        mdns: settings.mdns,
        models: settings.model?.length ? settings.model : undefined,
        name: settings.name ?? [hostname().slice(0, 64)].find(isNodeName),
        channel: settings.channel,
        minClients: settings['min-clients'],
        seeds,
        maxMemory: settings['max-memory'],
        maxDisk: settings['max-disk'],
        maxFrameBytes: settings['max-frame'],
        maxUploads: settings['max-uploads'],
        maxUploadRate: settings['max-upload-rate'],
        lockTimeout: settings['lock-timeout'],
        threads: settings.threads ?? defaultThreads(settings['max-memory']),
      }),
    )
    const { started: node, port, taken } = listening
    running = node
    const problems = new ProblemLog(log)
    stops.push(
      () => problems.flush(),
      () => node.stop(),
    )
    logNodeEvents(node, log, problems)
    const observer = new Observer(node)
    stops.push(await keepRecent(node, observer, dir))
    if (taken) log('warn', 'port', `Port ${taken} is taken, so this node listens on ${port}.`, { taken, port })
    if (mirror || settings['on-version'] || settings.reload || settings.engine?.length) {
      const deliveries = new Deliveries(node, {
        ...{ dir, mirror, log, channel: settings.channel, models: settings.model, spare: settings['mirror-keep'] },
        readers: (signal) => createReaders(settings, { node, dir, log, signal }),
      })
      stops.push(() => deliveries.close())
      await deliveries.start()
    }
    node.daemonAttached()
    if (mirror) await mkdir(mirror, { recursive: true })
    for (const [model, seed] of seeds) {
      if (!settings.model?.length || settings.model.includes(model)) await seed.announce(node)
      else log('warn', 'seed', `The seed of ${quote(model)} is not used, since no --model names it.`, { model })
    }

    const http = settings.http && (await serveHttp(node, settings.http, observer))
    stops.push(() => http?.close())
    const onProblem: ControlOptions['onProblem'] = (problem) => problems.add(problem)
    if (readers) {
      await prepareReadersFolder(readers)
      const readOnly = await startControl(node, { dir, readers, onProblem, observer })
      stops.push(() => readOnly.close())
    }
    const control = await startControl(node, { dir, onProblem, observer })
    stops.push(() => control.close())
    signal.throwIfAborted()
    await saveSettings(dir, port ? { ...typed, port: String(port) } : typed)
    return { node, http: http?.url, stop }
  } catch (error) {
    await stop()
    throw error
  }
}
