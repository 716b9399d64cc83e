import type { Credited } from '../../history/records/authority.js'
import { ticketOf } from '../../history/records/authority.js'
import { MAX_MODELS, type Retirement } from '../../history/records/member-records.js'
import { beats, refOf, type SnapshotRecord, type VersionRef } from '../../history/records/model-records.js'
import { type Envelope, idOf } from '../../history/records/record.js'
import { UNSETTLED, union } from '../../history/records/roster.js'
import type { Cutoff } from '../api.js'
import type { Members } from './members.js'

/** What the owner can ask other members. Each call answers within seconds, if only with nothing. */
export interface Witnesses {
  /** Whether these members can show a sound record of the version. */
  confirm(model: string, version: VersionRef, peers: string[]): Promise<boolean>
  snapshots(model: string, peers: string[]): Promise<SnapshotRecord[]>
}

export interface CutoffsNeeds extends Members {
  witnesses: Witnesses
  /** Asks the members for their notices and their heads, as far as they answer within seconds. */
  hearAll(): Promise<unknown>
}

export const isBy = (subject: string, record: Envelope & Credited): boolean =>
  record.author === subject || ticketOf(record.credential) === subject

const lowestCutoff = ({ heads }: Retirement, model: string): number =>
  Math.min(...heads.flatMap((head) => (head.model === model ? head.seq : [])))

/** Where a writer's work ends when it loses the role: at the best head of each model that anyone else is known to have. */
export class Cutoffs {
  readonly #needs: CutoffsNeeds

  constructor(needs: CutoffsNeeds) {
    this.#needs = needs
  }

  /** Adds to `before` a cut-off for each model that it lacks, as far as one is known. */
  async settle(subject: string, before = UNSETTLED): Promise<Retirement> {
    const { identity, noticeboard, hearAll } = this.#needs
    const lacking = (): string[] => this.#models().filter((model) => this.lacks(before, model))
    if (before === UNSETTLED || lacking().length > 0) await hearAll()
    const models = lacking()
    const settled = await Promise.all(models.map((model) => this.#settleModel(subject, model)))
    const found = settled.filter(({ heads }) => heads.every(({ model, seq }) => seq < lowestCutoff(before, model)))
    const isInTouch = noticeboard.online().some(({ card }) => !isBy(subject, card))
    return {
      heads: [...before.heads, ...found.flatMap(({ heads }) => heads)].slice(0, 4 * MAX_MODELS),
      records: union(before.records, ...found.map(({ records }) => records)),
      open: before.open && (identity.models !== null || !isInTouch),
    }
  }

  /**
   * A cut-off that is lost, as with a restored owner's own versions, counts as lacking. Members would stay below it, at
   * a version of the former writer that joiners refuse.
   */
  lacks(retirement: Retirement, model: string): boolean {
    const { identity, noticeboard, store } = this.#needs
    const lowest = lowestCutoff(retirement, model)
    if (lowest === Infinity) return retirement.open
    const heads = [
      store.histories.get(model)?.head,
      ...noticeboard.online().map(({ peer }) => noticeboard.positionOf(peer, model)?.head),
    ]
    return identity.follows(model) && heads.every((head) => (head?.seq ?? 0) < lowest)
  }

  /** For the person who takes the role away. Call it before the former writer is forgotten. */
  describe({ heads }: Retirement): Cutoff[] {
    const { noticeboard } = this.#needs
    return this.#models().flatMap((model) => {
      const kept = heads.find((head) => head.model === model)
      const newest = Math.max(
        0,
        ...noticeboard.others().map(({ peer }) => noticeboard.positionOf(peer, model)?.head?.seq ?? 0),
      )
      if (!kept && newest === 0) return []
      const from = (kept?.seq ?? 0) + 1
      return {
        model,
        kept: kept ? { seq: kept.seq, id: kept.id } : null,
        cut: newest >= from ? { from, to: newest } : null,
      }
    })
  }

  #models(): string[] {
    const { noticeboard, store } = this.#needs
    return [
      ...new Set([
        ...store.histories.keys(),
        ...noticeboard.others().flatMap(({ positions }) => [...positions.keys()]),
      ]),
    ].sort()
  }

  async #settleModel(subject: string, model: string): Promise<Omit<Retirement, 'open'>> {
    const { identity, noticeboard, store, witnesses } = this.#needs
    const history = identity.follows(model) ? store.histories.get(model) : undefined
    const reports = noticeboard
      .others()
      .filter(({ card }) => !isBy(subject, card))
      .flatMap((member) => {
        const head = noticeboard.positionOf(member.peer, model)?.head
        return head ? { peer: member.peer, head, online: noticeboard.isOnline(member) } : []
      })
      .sort((a, b) => Number(beats(b.head, a.head)) - Number(beats(a.head, b.head)))
    const online = reports.filter(({ online }) => online)
    let best = history?.head && refOf(history.head)
    for (const id of [...new Set(online.map(({ head }) => head.id))].slice(0, 3)) {
      const holders = online.filter(({ head }) => head.id === id)
      const [{ head }] = holders
      if (
        beats(head, best) &&
        (await witnesses.confirm(
          model,
          head,
          holders.map(({ peer }) => peer),
        ))
      )
        best = head
    }
    best ??= reports[0]?.head
    const snapshots = [
      ...(history?.snapshots.values() ?? []),
      ...(await witnesses.snapshots(
        model,
        online.map(({ peer }) => peer),
      )),
    ]
    const theirs = snapshots.filter((snapshot) => isBy(subject, snapshot) && snapshot.version.seq <= (best?.seq ?? 0))
    return { heads: best ? [{ model, ...best }] : [], records: theirs.map(idOf) }
  }
}
