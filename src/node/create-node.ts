import { ThreadPool } from './runtime/thread-pool.js'
import './libp2p/node20.js'
import type { Libp2p } from '@libp2p/interface'
import { toWeightSyncError } from '../errors.js'
import { type DataFolder, openDataFolder, readOrMakeKey } from '../history/folder/data-folder.js'
import type { NodeOptions, ServiceOptions, WeightSync, WeightSyncNode } from './api.js'
import { openBucket } from './archive/buckets/open.js'
import type { HostedNode } from './daemon-api.js'
import type { Host } from './host.js'
import { type Components, startLibp2p } from './libp2p/start.js'
import { limitStrangers } from './libp2p/strangers.js'
import { Libp2pTransport } from './libp2p/transport.js'
import { MeshNode } from './mesh-node.js'
import { systemEnv } from './runtime/system-env.js'
import { sleep } from './runtime/waiting.js'

async function stopLibp2p(libp2p: Libp2p, { addressManager }: Components): Promise<void> {
  await libp2p.stop()
  // libp2p leaves a timer of 1 s for its addresses, and its queues some of 1 ms.
  await (addressManager as { _updatePeerStoreAddresses?: { stop?(): unknown } })._updatePeerStoreAddresses?.stop?.()
  await sleep(systemEnv, 2)
}

const bucketOf = async ({ archive, proxy }: ServiceOptions): Promise<Host['bucket']> =>
  archive === undefined ? undefined : openBucket(archive, proxy)

/** `openFolder` lets tests put a volume of their own under a real node. */
export async function createHostedNode(
  options: NodeOptions & Pick<Host, 'seeds' | 'minClients' | 'awaitsDaemon'> & { isDaemon?: boolean } = {},
  openFolder: (dir: string | undefined) => Promise<DataFolder> = (dir) => openDataFolder(dir, systemEnv),
): Promise<HostedNode> {
  const { isDaemon, seeds, minClients, awaitsDaemon, ...own } = options
  const { signal, privateKey } = own
  signal?.throwIfAborted()
  const node = new MeshNode(own)
  const bucket = await bucketOf(options)
  const folder = await openFolder(options.dir)
  try {
    const start = async (): ReturnType<typeof startLibp2p> =>
      startLibp2p(privateKey ?? (await readOrMakeKey(folder.files, systemEnv.randomBytes)), options)
    const { libp2p, components } = await start().catch((error: unknown) =>
      folder.close().then(() => Promise.reject(error)),
    )
    limitStrangers(libp2p, (peer) => node.isMember(peer))
    const threads = new ThreadPool(options.threads)
    const close = (): Promise<void> =>
      stopLibp2p(libp2p, components)
        .finally(() => threads.close())
        .finally(() => bucket?.close())
        .finally(folder.close)
    const ephemeral = !privateKey && !folder.files.volume.durable
    const transport = new Libp2pTransport(components, { isOurs: true })
    await node.open(
      {
        env: systemEnv,
        ...threads.host(isDaemon),
        mayMoveToDisk: isDaemon,
        seeds,
        minClients,
        awaitsDaemon,
        transport,
        bucket,
        folder,
        privateKey: components.privateKey,
        ephemeral,
        close,
      },
      signal,
    )
    return node
  } catch (error) {
    throw signal?.aborted ? signal.reason : toWeightSyncError(error)
  }
}

/** Resolves once the node has loaded its folder and, on a first join, has been admitted. */
export function createNode(options: NodeOptions = {}): Promise<WeightSyncNode> {
  return createHostedNode({ ...options, isDaemon: false })
}

/** For the `services` of an application's own libp2p node, with which it starts and stops. */
export function weightsync(options: ServiceOptions = {}): (components: Components) => WeightSync {
  return (components) => {
    const node = new MeshNode(options)
    return Object.assign(node, {
      start: (): void => {},
      afterStart: async (): Promise<void> => {
        const bucket = await bucketOf(options)
        const folder = await openDataFolder(options.dir, systemEnv)
        const transport = new Libp2pTransport(components, { isOurs: false })
        const { privateKey } = components
        const threads = new ThreadPool(options.threads)
        const close = (): Promise<void> =>
          threads
            .close()
            .finally(() => bucket?.close())
            .finally(folder.close)
        await node.open({
          env: systemEnv,
          ...threads.host(),
          transport,
          bucket,
          folder,
          privateKey,
          ephemeral: false,
          close,
        })
      },
      beforeStop: (): Promise<void> => node.stop(),
    })
  }
}
