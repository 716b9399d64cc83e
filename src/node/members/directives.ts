import { EventEmitter } from 'node:events'
import {
  type ChannelDirective,
  type Deletion,
  type Directive,
  deletionBefore,
  directiveIn,
} from '../../history/records/directives.js'
import type { PolicyRecord } from '../../history/records/member-records.js'
import type { VersionRecord, VersionRef } from '../../history/records/model-records.js'
import type { Noticeboard } from './noticeboard.js'

type Signed<D extends Directive> = D & { counter: number }

interface OfModel {
  channels: Map<string, Signed<ChannelDirective>>
  deletion?: Signed<Deletion>
}

/** The channels and deletions among the noticeboard's rules. */
export class Directives extends EventEmitter<{ changed: [model: string] }> {
  readonly #noticeboard: Noticeboard
  readonly #models = new Map<string, OfModel>()

  constructor(noticeboard: Noticeboard) {
    super()
    this.#noticeboard = noticeboard
    noticeboard.on('notice', (notice) => {
      if (notice.type === 'roster') this.#readAll()
      const model = notice.type === 'policy' && this.#read(notice)
      if (model) this.emit('changed', model)
    })
  }

  deletionOf(model: string): Signed<Deletion> | undefined {
    return this.#models.get(model)?.deletion
  }

  /** Whatever was published without knowing of the last deletion is deleted, however late it turns up. */
  isDeleted(version: VersionRecord): boolean {
    return deletionBefore(version) < (this.deletionOf(version.model)?.counter ?? 0)
  }

  /** By name, those that have been cleared too. */
  channelsOf(model: string): Signed<ChannelDirective>[] {
    const { channels, deletion } = this.#models.get(model) ?? {}
    return [...(channels?.values() ?? [])]
      .filter(({ after }) => after >= (deletion?.counter ?? 0))
      .sort((a, b) => (a.channel < b.channel ? -1 : 1))
  }

  channel(model: string, name: string): Signed<ChannelDirective> | undefined {
    return this.channelsOf(model).find(({ channel }) => channel === name)
  }

  versionOn(model: string, channel: string): VersionRef | undefined {
    return this.channel(model, channel)?.promotions[0].version ?? undefined
  }

  #read(record: PolicyRecord): string | undefined {
    const directive = directiveIn(record)
    if (!directive) return undefined
    const known: OfModel = this.#models.get(directive.model) ?? { channels: new Map() }
    const signed = { ...directive, counter: record.counter }
    this.#models.set(directive.model, known)
    if (signed.kind === 'channel') known.channels.set(signed.channel, signed)
    else known.deletion = signed
    return directive.model
  }

  /** The noticeboard has dropped those of former writers. */
  #readAll(): void {
    const models = [...this.#models.keys()]
    this.#models.clear()
    for (const record of this.#noticeboard.policies.values()) this.#read(record)
    for (const model of models) this.emit('changed', model)
  }
}
