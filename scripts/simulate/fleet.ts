// What an operator does: channels, holds and deletion, and what must come of them.

import { keyOfRule, type Rule } from '../../src/history/records/rules.js'
import type { Version } from '../../src/node/api.js'
import type { HostedModel } from '../../src/node/daemon-api.js'
import type { Member } from './member.js'
import { rulesOf } from './revocations.js'
import { shortName } from './truth.js'
import type { World } from './world.js'

export const CHANNEL = 'stable'

export class Operator {
  readonly #world: World
  /** Versions that were live on a writer when it deleted their model. */
  readonly #deleted: { by: Member; version: Version }[] = []
  /** What the owner had stored of members' channels, deletions and policies when it changed their roles. */
  readonly #beforeCutoff: Rule[] = []

  constructor(world: World) {
    this.#world = world
  }

  promote(member: Member, model: HostedModel, seq: number | undefined, wait = false): Promise<unknown> {
    const { truth, journal, members } = this.#world
    return member.call(`promotes ${model.name}@${seq ?? 'head'}`, async () => {
      const entry = (await model.log({ limit: 10 })).find((version) => seq === undefined || version.seq === seq)
      if (!entry) return
      truth.promoted.add(entry.id)
      const { acks } = await model.promote(CHANNEL, { at: entry, wait, timeout: 8000 })
      const served = (peer: string): boolean =>
        members.some((each) => each.peer === peer && each.applied.get(model.name)?.some(({ id }) => id === entry.id))
      for (const { peer } of acks)
        journal.check(served(peer), 'exact', `${peer} has acked ${shortName(entry)}, and never served it`)
    })
  }

  async hold(member: Member, model: HostedModel, until: () => Promise<void>): Promise<void> {
    if (member.heldAt.has(model.name)) return
    member.heldAt.set(model.name, undefined)
    member.wasEverHeld = true
    const version = await member.call(`holds ${model.name}`, () => model.hold())
    if (version && member.heldAt.has(model.name)) member.heldAt.set(model.name, version.id)
    await until()
    await this.#resume(member, model.name)
  }

  async delete(member: Member, model: HostedModel): Promise<void> {
    const { version } = model
    this.#world.truth.mayBeDeleted.add(model.name)
    if ((await member.call(`deletes ${model.name}`, () => model.delete())) && version)
      this.#deleted.push({ by: member, version })
  }

  /** Call it before the owner changes a member's role. */
  noteCutoff({ peer }: Member): void {
    this.#beforeCutoff.push(...rulesOf(this.#world.owner).filter(({ author }) => author === peer))
  }

  /** Members that lack a rule which has outlived its writer's role, or that differ from the owner on one. */
  lostRules(members: readonly Member[]): string[] {
    const { owner } = this.#world
    const listed = (member: Member): string =>
      String(
        rulesOf(member)
          .map((rule) => `${keyOfRule(rule)} ${rule.counter}`)
          .sort(),
      )
    const lost = this.#lasting.filter(
      (rule) => !rulesOf(owner).some((kept) => keyOfRule(kept) === keyOfRule(rule) && kept.counter >= rule.counter),
    )
    const differing = members.filter((member) => member.plan.hasFolder && listed(member) !== listed(owner))
    return [
      ...lost.map(keyOfRule),
      ...differing.map((member) => `${member.name} has ${listed(member)}, and not ${listed(owner)}`),
    ]
  }

  async resumeAll(members: readonly Member[]): Promise<void> {
    for (const member of members)
      for (const [name, { onHold }] of Object.entries(member.node?.status().models ?? {}))
        if (onHold) await this.#resume(member, name)
  }

  /** Members that serve something else than a writer's channel names, though that writer retains it. */
  offTarget(members: readonly Member[]): string[] {
    const isSound = this.#world.members.every(({ flipped }) => flipped.size === 0)
    return members.flatMap(({ name, node, plan }) =>
      Object.entries((isSound && plan.options.channel && node?.status().models) || {}).flatMap(([model, status]) => {
        const [{ version, promotions = [] } = { version: null }] = node?.model(model).channels() ?? []
        const promoter = members.find(({ peer }) => peer === promotions[0]?.by)
        if (
          !version ||
          status.id === version.id ||
          !promoter ||
          promoter.wasRestored ||
          status.problem?.code === 'over_budget'
        )
          return []
        return `${name} serves ${model}@${status.seq}, and its channel names ${version.seq} (${status.problem?.message})`
      }),
    )
  }

  /** Members that have a version which a lasting deletion has retired. */
  undeleted(members: readonly Member[]): string[] {
    const lasting = this.#deleted.filter(({ by, version }) =>
      by.hasOtherRole || by.revoked
        ? this.#lasting.some(
            (rule) => rule.type === 'deletion' && rule.author === by.peer && rule.last.id === version.id,
          )
        : members.includes(by) && !by.wasRestored,
    )
    return lasting.flatMap(({ version }) =>
      members.flatMap(({ name, node }) => {
        const { id, head } = node?.status().models[version.model] ?? {}
        return id === version.id || head?.id === version.id ? `${name} has ${shortName(version)}` : []
      }),
    )
  }

  /** An owner that is restored from a backup may have had the only copy. */
  get #lasting(): Rule[] {
    return this.#world.owner.wasRestored ? [] : this.#beforeCutoff
  }

  async #resume(member: Member, model: string): Promise<void> {
    member.heldAt.delete(model)
    await member.call(`resumes ${model}`, async () => member.node?.model(model).resume())
  }
}
