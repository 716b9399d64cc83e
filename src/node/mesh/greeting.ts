import type { Clock } from '../../clock.js'
import { hasCode, WeightSyncError } from '../../errors.js'
import { encodeMessage, MESSAGE_TYPES } from '../../framing/frames.js'
import type { CardRecord, RosterRecord } from '../../history/records/member-records.js'
import { RECORD_FORMAT } from '../../history/records/record.js'
import { type Meter, UNMETERED } from '../../streams/bounded-stream.js'
import { peerOfAddress } from '../members/addresses.js'
import { type Answer, type Request, SMALL_MESSAGE_BYTES } from './messages.js'
import { readAnswer } from './requests.js'
import type { Connection, Transport } from './transport.js'
import { WatchedLane } from './watched-lane.js'

const HELLO_MS = 15_000
/** A card and a roster, at the most that either may hold. */
const MAX_REPLY_BYTES = 16 * 2 ** 20

/** The roster goes with a request only to prove an `allow` that the other side may not have heard of. */
export function provingRoster(card: CardRecord, rosters: readonly RosterRecord[]): RosterRecord | null {
  const roster = rosters.find(({ standings }) =>
    standings.some(({ subject, role }) => subject === card.author && role !== 'revoked'),
  )
  return roster && JSON.stringify([card, roster]).length < SMALL_MESSAGE_BYTES - 1024 ? roster : null
}

export const upgradeAdvice = (peer: string): string =>
  `${peer} runs an older release than the member that it has met, and the two cannot talk. Upgrade weightsync on it. It keeps what it has.`

/**
 * On a stream of its own, since there is no link yet. A member of an older release refuses it with
 * `unsupported_version`, and one of a newer release with `future_format`.
 */
export async function sayHello(
  clock: Clock,
  connection: Connection,
  meter: Meter,
  hello: Request<'hello'>,
): Promise<Answer<'hello'>> {
  const lane = new WatchedLane(clock, connection, meter, (quietMs) => quietMs > HELLO_MS)
  const screen = (length: number): void => {
    if (length > MAX_REPLY_BYTES)
      throw new WeightSyncError('too_large', `${connection.peer} greets with ${length} bytes.`)
  }
  try {
    const message = encodeMessage({ ...hello, format: RECORD_FORMAT })
    return readAnswer('hello', await lane.request(MESSAGE_TYPES.hello, message, screen)).body
  } catch (error) {
    throw hasCode(error, 'unsupported_version')
      ? new WeightSyncError(error.code, upgradeAdvice(connection.peer))
      : error
  } finally {
    lane.close(new WeightSyncError('aborted', 'The greeting has ended.'))
  }
}

/** For a peer that was allowed by id, and has yet to learn which mesh that was in. */
export async function askForMesh(
  clock: Clock,
  transport: Transport,
  address: string,
  signal: AbortSignal,
): Promise<string> {
  const connection = await transport.dial(peerOfAddress(address), [address], signal)
  const { card } = await sayHello(clock, connection, UNMETERED, { card: null, roster: null, degree: 0 })
  if (card) return card.mesh
  throw new WeightSyncError('malformed', 'The member answered with no card.')
}
