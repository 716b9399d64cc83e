import type { ConnectionManager } from '@libp2p/interface-internal'
import type { Ack } from '../../framing/ack.js'
import type { Meter } from '../../streams/bounded-stream.js'
import { type PushPayload, pushFrame } from '../../streams/client.js'
import type { ProgressOptions } from '../api.js'
import { dialAny, parseAddress, peerOfAddress } from '../members/addresses.js'

export async function pushTo(
  connections: ConnectionManager,
  address: string,
  payload: PushPayload,
  { signal, onProgress, meter }: ProgressOptions & { signal: AbortSignal; meter: Meter },
): Promise<Ack> {
  parseAddress(address)
  const connection = await dialAny(connections, peerOfAddress(address), [address], signal)
  return pushFrame(connection, payload, {
    meter,
    signal,
    onBytes: (done) => onProgress?.({ phase: 'write', done, total: payload.length }),
  })
}
