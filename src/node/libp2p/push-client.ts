import type { ConnectionManager } from '@libp2p/interface-internal'
import type { Ack } from '../../framing/ack.js'
import { type PushPayload, pushFrame } from '../../streams/client.js'
import { parseAddress, peerOfAddress } from '../members/addresses.js'
import type { PushOptions } from '../mesh/transport.js'
import { dialAny } from './dial.js'

export async function pushTo(
  connections: ConnectionManager,
  address: string,
  payload: PushPayload,
  options: PushOptions,
): Promise<Ack> {
  const target = String(parseAddress(address))
  return pushFrame(await dialAny(connections, peerOfAddress(target), [target], options.signal), payload, options)
}
