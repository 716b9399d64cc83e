// What an operator does: channels, holds and deletion, and what must come of them.

import { keyOfRule, type Rule } from '../../src/history/records/rules.js'
import type { Version } from '../../src/node/api.js'
import type { HostedModel } from '../../src/node/daemon-api.js'
import { NO_COPY, suppliersOf } from './copies.js'
import type { Member } from './member.js'
import type { ModelPlan } from './plan.js'
import { rulesOf } from './revocations.js'
import { shortName } from './truth.js'
import type { World } from './world.js'

export const CHANNEL = 'stable'

export class Operator {
  readonly #world: World
  /** Versions that were a writer's head when it deleted their model. */
  readonly #deleted: { by: Member; restores: number; version: Version }[] = []
  /** What the owner had stored of members' channels, deletions and policies when it changed their roles. */
  readonly #beforeCutoff: { rule: Rule; restores: number }[] = []
  /** What the members that stay had stored when the faults stopped. */
  #stored: Rule[] = []

  constructor(world: World) {
    this.#world = world
  }

  promote(member: Member, model: HostedModel, seq: number | undefined, wait = false): Promise<unknown> {
    const { truth, journal, members } = this.#world
    return member.call(`promotes ${model.name}@${seq ?? 'head'}`, async () => {
      const entry = (await model.log({ limit: 10 })).find((version) => seq === undefined || version.seq === seq)
      if (!entry) return
      truth.promoted.set(entry.id, entry.author)
      const { acks } = await model.promote(CHANNEL, { at: entry, wait, timeout: 8000 })
      const served = (peer: string): boolean =>
        members.some((each) => each.peer === peer && each.servedOf(model.name).some(({ id }) => id === entry.id))
      for (const { peer } of acks)
        journal.check(served(peer), 'exact', `${peer} has acked ${shortName(entry)}, which it or its sink never had`)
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
    const [version, { restores }] = [model.head?.version, member]
    this.#world.truth.mayBeDeleted.add(model.name)
    if ((await member.call(`deletes ${model.name}`, () => model.delete())) && version)
      this.#deleted.push({ by: member, restores, version })
  }

  /** Call it before the owner changes a member's role. */
  noteCutoff({ peer }: Member): void {
    const { owner } = this.#world
    for (const rule of rulesOf(owner))
      if (rule.author === peer) this.#beforeCutoff.push({ rule, restores: owner.restores })
  }

  /** Call it when the faults stop. */
  noteStored(members: readonly Member[]): void {
    this.#stored = members.flatMap(rulesOf)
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
    const [owners, ownersList] = [rulesOf(owner), listed(owner)]
    const lost = this.#lasting.filter(
      (rule) => !owners.some((kept) => keyOfRule(kept) === keyOfRule(rule) && kept.counter >= rule.counter),
    )
    const differing = members.filter((member) => member.plan.hasFolder && listed(member) !== ownersList)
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

  /** Members that serve something else than their channel names. One may, if no copy is left and it says so. */
  async offTarget(members: readonly Member[], models: readonly ModelPlan[]): Promise<string[]> {
    const found: string[] = []
    for (const member of members.filter(({ plan }) => plan.options.channel)) {
      for (const [model, { id, seq, channels, problem }] of Object.entries(member.node?.status().models ?? {})) {
        const version = channels[CHANNEL]
        if (!version || id === version.id) continue
        const isCutOff =
          problem?.code === 'revoked' && this.#world.isFormerWriter(this.#world.truth.promoted.get(version.id) ?? '')
        const others = members.filter((other) => other !== member)
        const suppliers = NO_COPY.includes(problem?.code ?? '') && (await suppliersOf(model, version, others, models))
        if (isCutOff || (suppliers && suppliers.length === 0)) continue
        found.push(
          `${member.name} serves ${model}@${seq}, and its channel names ${version.seq} (${suppliers}: ${problem?.message})`,
        )
      }
    }
    return found
  }

  /** Members that have a version which a lasting deletion has retired. */
  undeleted(members: readonly Member[]): string[] {
    const { owner } = this.#world
    const deletions = [...this.#lasting, ...rulesOf(owner)].filter((rule) => rule.type === 'deletion')
    const sure = this.#deleted.filter(
      ({ by, restores }) => members.includes(by) && !by.hasOtherRole && by.restores === restores,
    )
    const versions = [
      ...sure.map(({ version }) => version),
      ...deletions.map(({ model, last }) => ({ model, ...last })),
    ]
    const statuses = members.map(({ name, node }) => ({
      name,
      models: versions.length > 0 ? node?.status().models : {},
    }))
    return versions.flatMap((version) =>
      statuses.flatMap(({ name, models }) => {
        const { id, head } = models?.[version.model] ?? {}
        return id === version.id || head?.id === version.id ? `${name} has ${shortName(version)}` : []
      }),
    )
  }

  /** An owner that has been restored from a backup since the cut-off may have had the only copy. */
  get #lasting(): Rule[] {
    const { restores } = this.#world.owner
    const ofWriters = this.#stored.filter(({ author }) => !this.#world.isFormerWriter(author))
    return [...ofWriters, ...this.#beforeCutoff.flatMap((each) => (each.restores === restores ? each.rule : []))]
  }

  async #resume(member: Member, model: string): Promise<void> {
    member.heldAt.delete(model)
    await member.call(`resumes ${model}`, async () => member.node?.model(model).resume())
  }
}
