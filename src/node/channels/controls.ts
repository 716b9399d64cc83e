import { quote, WeightSyncError } from '../../errors.js'
import { nameOf, refOf, type VersionRecord, type VersionRef } from '../../history/records/model-records.js'
import { idOf } from '../../history/records/record.js'
import { REMEMBERED_PROMOTIONS } from '../../history/records/rules.js'
import type { Channel, Deleted, Promoted, PromoteOptions } from '../api.js'
import type { Channels } from '../members/channels.js'
import { checkChannel } from '../members/names.js'
import type { RuleMaker } from '../members/rule-maker.js'
import type { Acks } from '../publish/acks.js'
import type { Publisher } from '../publish/publisher.js'
import type { Holding } from '../replica/holding.js'
import { toVersion } from '../replica/public-version.js'
import type { Retirement } from './retirement.js'

interface ControlsNeeds extends Holding {
  ruleMaker: RuleMaker
  publisher: Pick<Publisher, 'catchUp'>
  acks: Acks
  retirement: Retirement
}

export function channelsOf(channels: Channels, model: string): Channel[] {
  return channels.of(model).map(({ channel, promotions }) => ({
    name: channel,
    version: structuredClone(promotions[0].version),
    promotions: promotions.map(({ version, by, time }) => ({
      version: structuredClone(version),
      by,
      time: new Date(time).toISOString(),
    })),
  }))
}

/** A writer's calls that steer a model in the whole mesh, from end to end. */
export class Controls {
  readonly #needs: ControlsNeeds

  constructor(needs: ControlsNeeds) {
    this.#needs = needs
  }

  async promote(channel: string, options: PromoteOptions & { signal: AbortSignal }): Promise<Promoted> {
    const { channels, deletions, replica, acks } = this.#needs
    const { model, history } = replica
    checkChannel(channel)
    const head = await this.#begin('promote', options.signal)
    const version = options.at === undefined ? head : await history.branch.resolve(options.at)
    const audience = acks.audienceOf(options, channel)
    if (!history.baseOf(idOf(version)) || deletions.covers(version)) {
      const message = `The weights of ${nameOf(version)} are not retained on this node, so it cannot be promoted here.`
      throw new WeightSyncError('gone', `${message} \`log\` shows those that are.`)
    }
    const previous = structuredClone(channels.versionOn(model, channel) ?? null)
    await this.#point(head, channel, refOf(version)).finally(history.protect(idOf(version)))
    return {
      ...toVersion(version),
      channel,
      previous,
      acks: audience ? await acks.waitFor(version, audience, options) : [],
    }
  }

  async clear(channel: string, signal: AbortSignal): Promise<void> {
    const { channels, replica } = this.#needs
    const head = await this.#begin('clear a channel', signal)
    if (!channels.versionOn(replica.model, channel))
      throw new WeightSyncError(
        'not_found',
        `Model ${quote(replica.model)} has no channel ${quote(String(channel))}. \`status\` lists them.`,
      )
    await this.#point(head, channel, null)
  }

  async delete(signal: AbortSignal): Promise<Deleted> {
    const { clock, ruleMaker, replica, retirement } = this.#needs
    const { model, history } = replica
    const head = await this.#begin('delete a model', signal)
    const last = refOf(head)
    await ruleMaker.make(() => ({ type: 'deletion', model, last, time: Math.max(0, clock.date()) }), head.after)
    // The deletion stands, and this node goes on trying.
    await retirement.run().catch(() => {})
    return { model, last, pins: [...history.pins.keys()] }
  }

  /** `null` clears the channel. */
  #point({ model, after }: VersionRecord, channel: string, version: VersionRef | null): Promise<unknown> {
    const { clock, identity, channels, ruleMaker } = this.#needs
    return ruleMaker.make(() => {
      const promotion = { version, by: identity.peer, time: Math.max(0, clock.date()) }
      const promotions = [promotion, ...(channels.get(model, channel)?.promotions ?? [])]
      return { type: 'channel', model, channel, after, promotions: promotions.slice(0, REMEMBERED_PROMOTIONS) }
    })
  }

  /** Gives the head. */
  async #begin(action: string, signal: AbortSignal): Promise<VersionRecord> {
    const { identity, replica, publisher } = this.#needs
    identity.requireRole('writer', action)
    identity.requireFollowed(replica.model)
    await publisher.catchUp(signal)
    return replica.history.head ?? replica.requireLive().version
  }
}
