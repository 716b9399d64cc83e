import type { VersionRef } from '../../history/records/model-records.js'
import { sortBy } from '../../history/records/record.js'
import type { ChannelRecord } from '../../history/records/rules.js'
import type { Deletions } from './deletions.js'
import type { Noticeboard } from './noticeboard.js'

/** Where the writers have pointed each model's channels. A deletion ends those that came before it. */
export class Channels {
  readonly #noticeboard: Noticeboard
  readonly #deletions: Deletions

  constructor(noticeboard: Noticeboard, deletions: Deletions) {
    this.#noticeboard = noticeboard
    this.#deletions = deletions
  }

  /** By name, those that have been cleared too. */
  of(model: string): ChannelRecord[] {
    const all = [...this.#noticeboard.rules.values()].filter((rule) => rule.type === 'channel')
    return sortBy(
      all.filter((rule) => rule.model === model && !this.#deletions.covers(rule)),
      ({ channel }) => channel,
    )
  }

  get(model: string, name: string): ChannelRecord | undefined {
    const rule = this.#noticeboard.rule('channel', model, name)
    return rule && !this.#deletions.covers(rule) ? rule : undefined
  }

  versionOn(model: string, name: string): VersionRef | undefined {
    return this.get(model, name)?.promotions[0].version ?? undefined
  }
}
