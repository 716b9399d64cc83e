// What a data folder's identity can do with no daemon.
import './libp2p/node20.js'
import type { PrivateKey } from '@libp2p/interface'
import { peerIdFromPrivateKey } from '@libp2p/peer-id'
import type { Ack } from '../framing/ack.js'
import { openDataFolder, readDataFolder, readKey, readOrMakeKey } from '../history/folder/data-folder.js'
import { UNMETERED } from '../streams/bounded-stream.js'
import type { ProgressOptions } from './api.js'
import { foundMesh } from './members/founding.js'
import { systemEnv } from './runtime/system-env.js'

async function folderKey(dir: string): Promise<PrivateKey> {
  const stored = await readDataFolder(dir).then(readKey, () => undefined)
  if (stored) return stored
  const folder = await openDataFolder(dir, systemEnv)
  return readOrMakeKey(folder.files, systemEnv.randomBytes).finally(folder.close)
}

/** Makes the key if there is none yet. */
export async function folderPeer(dir: string): Promise<string> {
  return peerIdFromPrivateKey(await folderKey(dir)).toString()
}

export async function foundInFolder(dir: string, expires: number | 'never'): ReturnType<typeof foundMesh> {
  const { files, close } = await openDataFolder(dir, systemEnv)
  return readOrMakeKey(files, systemEnv.randomBytes)
    .then((key) => foundMesh(files, key, systemEnv, expires))
    .finally(close)
}

export async function pushFromFolder(
  dir: string,
  address: string,
  length: number,
  chunks: AsyncIterable<Uint8Array>,
  options: ProgressOptions = {},
): Promise<Ack> {
  const [{ startLibp2p }, { pushTo }] = await Promise.all([
    import('./libp2p/start.js'),
    import('./libp2p/push-client.js'),
  ])
  const { libp2p, components } = await startLibp2p(await folderKey(dir), { listen: [] })
  try {
    const signal = options.signal ?? new AbortController().signal
    return await pushTo(
      components.connectionManager,
      address,
      { length, chunks },
      { signal, meter: UNMETERED, onBytes: (done) => options.onProgress?.({ phase: 'write', done, total: length }) },
    )
  } finally {
    await libp2p.stop()
  }
}
