import { readRules } from '../../history/folder/data-folder.js'
import type { CardRecord, DismissalRecord, RosterRecord } from '../../history/records/member-records.js'
import { isRule, type Rule } from '../../history/records/rules.js'
import { JobQueue } from '../../job-queue.js'
import { backOff } from '../runtime/back-off.js'
import type { BackgroundJob } from '../runtime/tasks.js'
import type { LastSeen, Member } from './member.js'
import type { Self } from './members.js'
import type { Noticeboard } from './noticeboard.js'

const RETRY_MS = { first: 1000, most: 60_000 }
const REMEMBERED_MODELS = 32

/** The file `members`. It is empty only if the mesh has never had another, and `null` if all have been forgotten. */
type StoredMembers = { card: CardRecord; absentMs: number; last?: LastSeen }[]

type Decision = RosterRecord | Rule | DismissalRecord
type FileName = 'rules' | 'members'

interface NoticeFilesNeeds extends Self {
  noticeboard: Noticeboard
}

/** Keeps the noticeboard's lasting part in the data folder: the rules, and the members' cards and last known state. */
export class NoticeFiles {
  /** Whether the mesh had no other member when this run began. One whose file `members` is lost cannot know. */
  beganAlone = false
  readonly #needs: NoticeFilesNeeds
  readonly #queue = new JobQueue()
  readonly #outdated = new Set<FileName>()
  readonly #saving: BackgroundJob
  #failures = 0

  constructor(needs: NoticeFilesNeeds) {
    this.#needs = needs
    this.#saving = needs.tasks.job(() => this.#saveOrRetry())
  }

  /** From then on, whatever the noticeboard hears is saved. One that `looksForOthers` does not take itself for alone. */
  async load(looksForOthers: boolean): Promise<void> {
    const { store, noticeboard, problems, peer } = this.#needs
    const { rosters, rules } = await readRules(store.files)
    for (const roster of rosters) await noticeboard.post(roster)
    const members = await store.files.readSealed<StoredMembers>('members').catch((error) => void problems.report(error))
    this.beganAlone = members?.length === 0 && !looksForOthers
    try {
      for (const rule of rules) noticeboard.keep(rule)
      for (const { card, absentMs, last } of members ?? []) {
        noticeboard.keep(card, { age: absentMs })
        const member = noticeboard.members.get(card.author)
        if (member) member.remembered = last
      }
    } catch (error) {
      problems.report(error)
    }
    noticeboard.on('notice', (notice) => {
      if (notice.type === 'roster' || notice.type === 'dismissal' || isRule(notice)) this.#saveWithin('rules', 0)
      if (notice.type === 'card' && notice.author !== peer) this.#saveWithin('members', 50)
      if (notice.type === 'report' && notice.next === 0 && notice.author !== peer) this.#saveWithin('members', 1000)
    })
    for (const event of ['forgot', 'lost'] as const) noticeboard.on(event, () => this.#saveWithin('members', 1000))
  }

  /**
   * This node's own decision takes effect only once it is stored. If that fails, nothing has changed. The `standing`
   * rules are put back afterwards, in case one that the decision voids has replaced them meanwhile.
   */
  enact(decision: Decision, standing: Rule[] = []): Promise<void> {
    const { noticeboard } = this.#needs
    return this.#queue.run(async () => {
      await this.#writeRules([decision, ...standing]).catch((error: unknown) => {
        // A write can fail after its rename.
        this.#saveWithin('rules', 0)
        throw error
      })
      await noticeboard.post(decision)
      for (const rule of standing) noticeboard.keep(rule)
    })
  }

  /** Resolves once what has been heard is stored. */
  flush(): Promise<void> {
    return this.#save()
  }

  /** At the node's end. A full disk must not keep it from stopping. */
  async saveLast(): Promise<void> {
    if (this.#needs.noticeboard.others().length > 0) this.#outdated.add('members')
    await this.#save().catch(() => {})
  }

  #saveWithin(file: FileName, ms: number): void {
    this.#outdated.add(file)
    if (ms === 0) this.#saving.now()
    else this.#saving.within(ms)
  }

  async #saveOrRetry(): Promise<void> {
    try {
      await this.#save()
      this.#failures = 0
    } catch (error) {
      if (this.#failures === 0) this.#needs.problems.report(error)
      this.#saving.within(backOff(this.#failures++, RETRY_MS))
    }
  }

  #save(): Promise<void> {
    return this.#queue.run(async () => {
      for (const file of ['rules', 'members'] as const) {
        if (!this.#outdated.delete(file)) continue
        await (file === 'rules' ? this.#writeRules() : this.#writeMembers()).catch((error: unknown) => {
          this.#outdated.add(file)
          throw error
        })
      }
    })
  }

  /** Of records that replace one another, loading keeps the right one. */
  async #writeRules(added: Decision[] = []): Promise<void> {
    const { authority, noticeboard, store } = this.#needs
    const replaced = [...noticeboard.replaced.values()].flat()
    const standing = [...noticeboard.rules.values(), noticeboard.dismissal ?? []].flat()
    const records = new Set([...authority.rosters, ...replaced, ...standing, ...added])
    if (store.files.volume.durable) await store.writeSealed('rules', [...records], "Storing the mesh's rules")
  }

  async #writeMembers(): Promise<void> {
    const { noticeboard, store } = this.#needs
    if (!store.files.volume.durable) return
    const lastOf = (member: Member): LastSeen => {
      const last = noticeboard.lastSeenOf(member)
      return { ...last, versions: last.versions.slice(0, REMEMBERED_MODELS) }
    }
    // The file has no reports, so one that has left for good would look as if it had only vanished.
    const members: StoredMembers = noticeboard
      .others()
      .filter(({ card, report }) => !card.ephemeral || report?.next !== 0)
      .map((member) => ({
        card: member.card,
        absentMs: Math.round(noticeboard.absenceOf(member)),
        last: lastOf(member),
      }))
    await store.writeSealed('members', members.length > 0 ? members : null, "Storing the members' addresses")
  }
}
