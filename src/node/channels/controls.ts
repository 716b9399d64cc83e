import { quote, WeightSyncError } from '../../errors.js'
import { nameOf, refOf, type VersionRecord } from '../../history/records/model-records.js'
import { idOf } from '../../history/records/record.js'
import type { Channel, Deleted, Promoted, PromoteOptions } from '../api.js'
import type { Directives } from '../members/directives.js'
import type { Identity } from '../members/identity.js'
import { checkChannel } from '../members/names.js'
import type { Acks } from '../publish/acks.js'
import type { Publisher } from '../publish/publisher.js'
import { toVersion } from '../replica/public-version.js'
import type { Replica } from '../replica/replica.js'
import type { Directing } from './directing.js'
import type { Retirement } from './retirement.js'

interface ControlsNeeds {
  identity: Identity
  directives: Directives
  directing: Directing
  replica: Replica
  publisher: Pick<Publisher, 'catchUp'>
  acks: Acks
  retirement: Retirement
}

export function channelsOf(directives: Directives, model: string): Channel[] {
  return directives.channelsOf(model).map(({ channel, promotions }) => ({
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
    const { directives, directing, replica, acks } = this.#needs
    const { model, history } = replica
    checkChannel(channel)
    const head = await this.#begin('promote', options.signal)
    const version = options.at === undefined ? head : await history.branch.resolve(options.at)
    const audience = acks.audienceOf(options, channel)
    if (!history.baseOf(idOf(version)) || directives.isDeleted(version)) {
      const message = `The weights of ${nameOf(version)} are not retained on this node, so it cannot be promoted here.`
      throw new WeightSyncError('gone', `${message} \`log\` shows those that are.`)
    }
    const previous = structuredClone(directives.versionOn(model, channel) ?? null)
    await directing.point(head, channel, refOf(version)).finally(history.protect(idOf(version)))
    return {
      ...toVersion(version),
      channel,
      previous,
      acks: audience ? await acks.waitFor(version, audience, options) : [],
    }
  }

  async clear(channel: string, signal: AbortSignal): Promise<void> {
    const { directives, directing, replica } = this.#needs
    const head = await this.#begin('clear a channel', signal)
    if (!directives.versionOn(replica.model, channel))
      throw new WeightSyncError(
        'not_found',
        `Model ${quote(replica.model)} has no channel ${quote(String(channel))}. \`status\` lists them.`,
      )
    await directing.point(head, channel, null)
  }

  async delete(signal: AbortSignal): Promise<Deleted> {
    const { directing, replica, retirement } = this.#needs
    const { model, history } = replica
    const last = refOf(await this.#begin('delete a model', signal))
    await directing.delete(model, last)
    // The deletion stands, and this node goes on trying.
    await retirement.run().catch(() => {})
    return { model, last, pins: [...history.pins.keys()] }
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
