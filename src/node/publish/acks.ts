// Who has a version: followers' reports, read as acks.
import { type ErrorCode, isErrorCode, printable, quote, WeightSyncError } from '../../errors.js'
import { makeAck } from '../../framing/ack.js'
import { nameOf } from '../../history/content/replay.js'
import { refOf, type VersionRecord } from '../../history/records/model-records.js'
import type { ModelHistory } from '../../history/store/model-history.js'
import type { AckOptions, FollowerAck, Laggard } from '../api.js'
import { parsePeer } from '../members/addresses.js'
import type { Network } from '../network.js'
import { toVersion } from '../replica/public-version.js'
import { checkPositive, withSignals } from '../runtime/waiting.js'

const DEFAULT_WAIT_MS = 300_000
const NAMED_LAGGARDS = 10

export const knownCode = (code: string): ErrorCode => (isErrorCode(code) ? code : 'internal')

/** Whom a publish waits for. `peers` is absent when any `count` followers will do. */
export interface Audience {
  peers?: string[]
  count: number
}

/** Call it when the publish begins. */
export function audienceOf(
  { board, core }: Network,
  model: string,
  { wait, waitFor, timeout }: AckOptions,
): Audience | undefined {
  checkPositive(timeout, 'timeout')
  if (typeof waitFor === 'number') {
    if (Number.isSafeInteger(waitFor) && waitFor >= 0) return { count: waitFor }
    throw new WeightSyncError('bad_argument', '`waitFor` must be a whole number of followers, or a list of peer ids.')
  }
  if (!waitFor && !wait) return undefined
  const named = waitFor?.map((peer) => parsePeer(String(peer))) ?? board.followers(model).map(({ peer }) => peer)
  const peers = [...new Set(named)].filter((peer) => peer !== core.peer)
  return { peers, count: peers.length }
}

function laggardOf({ board }: Network, model: string, peer: string): Laggard {
  const member = board.members.get(peer)
  const position = member?.positions.get(model)?.position
  const seq = position?.applied?.seq ?? 0
  const because = (code: ErrorCode, reason: string): Laggard => ({ peer, seq, code, reason })
  if (!member) return because('not_a_member', 'It is not a member that this node knows.')
  if (!board.follows(peer, model)) return because('not_found', `It does not follow ${quote(model)}.`)
  if (!board.isOnline(member)) return because('unreachable', 'It is offline.')
  if (position?.problem) return because(knownCode(position.problem.code), printable(position.problem.message))
  if ((position?.head?.seq ?? 0) > seq)
    return because('pending', 'It has stored a newer version, but it or one of its clients has yet to apply it.')
  return because('timeout', `It is still at version ${seq}, and reports no fault.`)
}

export async function waitForAcks(
  network: Network,
  history: ModelHistory,
  version: VersionRecord,
  audience: Audience,
  options: AckOptions & { signal: AbortSignal; ownClientsHold(): boolean },
): Promise<FollowerAck[]> {
  const { board, core } = network
  const { model } = history
  const ref = refOf(version)
  const acks = new Map<string, FollowerAck>()
  const candidates = (): string[] =>
    (audience.peers ?? board.followers(model).map(({ peer }) => peer)).filter((peer) => !acks.has(peer))
  const check = async (): Promise<FollowerAck[] | undefined> => {
    const { branch } = history
    if (ref.seq >= branch.floor && !(await branch.includes(ref))) {
      throw new WeightSyncError(
        'head_moved',
        `Another writer's branch has replaced ${nameOf(version)}. Publish again to build on it.`,
        { details: ref },
      )
    }
    for (const peer of candidates()) {
      const { applied, bytes = 0 } = board.members.get(peer)?.positions.get(model)?.position ?? {}
      if (!applied || applied.seq < ref.seq || (applied.id !== ref.id && !(await branch.includes(applied)))) continue
      acks.set(peer, {
        ...makeAck({ from: version.author, bytesReceived: bytes, validFormat: true, version: { model, ...ref } }),
        peer,
      })
    }
    options.onProgress?.({ phase: 'wait', done: Math.min(acks.size, audience.count), total: audience.count })
    return acks.size >= audience.count && options.ownClientsHold() ? [...acks.values()] : undefined
  }

  const ms = options.timeout ?? DEFAULT_WAIT_MS
  const error = (): Error => {
    const late = audience.peers
      ? candidates()
      : board
          .others()
          .map(({ peer }) => peer)
          .filter((peer) => !acks.has(peer) && board.follows(peer, model))
    const laggards = late.map((peer) => laggardOf(network, model, peer))
    if (!options.ownClientsHold())
      laggards.push({
        peer: core.peer,
        seq: ref.seq - 1,
        code: 'pending',
        reason: "One of this node's own clients has yet to apply it.",
      })
    const named = laggards.slice(0, NAMED_LAGGARDS).map(({ peer, reason }) => ` ${peer}: ${reason}`)
    const more = laggards.length > NAMED_LAGGARDS ? ` And ${laggards.length - NAMED_LAGGARDS} more.` : ''
    return new WeightSyncError(
      'timeout',
      `Published ${nameOf(version)}, but after ${ms / 1000} s only ${acks.size} of ${audience.count} followers have it.${named.join('')}${more}`,
      { details: { ...ref, bytes: toVersion(version).bytes, acks: [...acks.values()], laggards } },
    )
  }
  return withSignals([options.signal], (signal) => core.changes.until(check, signal), { ms, error })
}
