import { quote, WeightSyncError } from '../../errors.js'
import { buffersOf, markBuffers } from '../../history/content/buffer-marks.js'
import { EntryWriter } from '../../history/content/entry-writer.js'
import { type BasedContribution, mergeSource } from '../../history/content/merge-source.js'
import { storedPieces } from '../../history/content/replay.js'
import { contributorOf, type Merge } from '../../history/records/model-records.js'
import { idOf, sortBy } from '../../history/records/record.js'
import { keyOfState } from '../../history/store/carry-box.js'
import type { Reservation } from '../../history/store/reservation.js'
import type { Proposal } from '../publish/proposal.js'
import type { Loaded, Opened } from '../replica/holder.js'
import type { Inheritance, MergeStates } from './merge-states.js'
import type { OpenRound } from './open-round.js'
import type { RoundNeeds } from './rounds.js'
import { hasOuterStep } from './rules.js'

interface MergeMakerNeeds extends RoundNeeds {
  round: OpenRound
  states: MergeStates
}

/** Makes the version that merges the open round, and stores the state that it leaves. */
export class MergeMaker {
  readonly #needs: MergeMakerNeeds

  constructor(needs: MergeMakerNeeds) {
    this.#needs = needs
  }

  /** Call it in the round's queue. `expect` is the id of the head that the round builds on. */
  async make(expect: string): Promise<void> {
    const { tasks, room, replica, maker, states } = this.#needs
    const { model, history } = replica
    const { carried } = history.contributions
    // Earlier tries that came to nothing.
    for (const state of carried.states())
      if (state.seq > (history.head?.seq ?? 0)) await carried.drop(keyOfState(state))
    const inheritance = await states.inherit()
    const reservation = room.reservation({ purpose: `Merging a round of ${quote(model)}`, needsSnapshot: false })
    const older = new Map<string, Opened>()
    const propose = async (head: Loaded | undefined): Promise<Proposal> => {
      if (!head) throw new WeightSyncError('damaged', `Model ${quote(model)} has no live weights to merge into.`)
      return this.#propose(head, await this.#based(head, older), inheritance, reservation)
    }
    await maker.make(propose, { signal: tasks.signal, expect, rereadable: true }).finally(() => {
      for (const opened of older.values()) opened.release()
      return reservation.release()
    })
  }

  async #based(head: Loaded, older: Map<string, Opened>): Promise<Required<BasedContribution>[]> {
    const { tasks, replica, round } = this.#needs
    const options = { signal: tasks.signal, leavesFree: head.version.modelBytes }
    const based: Required<BasedContribution>[] = []
    for (const record of sortBy(round.queued(), idOf)) {
      const { id } = record.base
      const staleness = await round.stalenessOf(record)
      if (staleness > 0 && !older.has(id))
        older.set(id, await replica.open(await replica.history.branch.resolve(record.base), options))
      based.push({ record, base: (older.get(id) ?? head).source, staleness })
    }
    return based
  }

  #propose(
    { version, source: head }: Loaded,
    based: Required<BasedContribution>[],
    { rounds, state: from }: Inheritance,
    reservation: Reservation,
  ): Proposal {
    const { pieces, policies, replica } = this.#needs
    const { carried } = replica.history.contributions
    const policy = policies.of(replica.model)
    const { strategy, trim, exclude, staleWeight, outerLr: lr, outerMomentum: momentum, buffers } = policy
    const outer = hasOuterStep(policy) && rounds >= policy.outerWarmup ? { lr, momentum, buffers } : null
    const state = new EntryWriter(head.layout, reservation)
    const recodes = policy.topK !== null
    const delta = recodes ? new EntryWriter(head.layout, reservation) : undefined
    const marks = markBuffers(head.layout, buffersOf(head.layout, version, ...based.map(({ record }) => record)))
    const carrying = { ...marks, staleWeight, outer, from: from?.pieces ?? [], state, delta }
    const source = mergeSource(head, based, { strategy, trim, exclude }, storedPieces(pieces), carrying)
    let left: Merge['state'] = null
    return {
      source,
      allowNonFinite: true,
      freesRoom: true,
      recodes,
      async complete() {
        const hash = source.totals().state
        left = hash === undefined ? null : { hash, pieces: await state.finish() }
        const recoded = await delta?.finish()
        await reservation.flush()
        const kept = left && { seq: version.seq + 1, ...left }
        if (kept) await reservation.forRecords(carried.bytesOf(kept), () => carried.keep(kept))
        return { pieces: recoded }
      },
      facts() {
        const { mergedElements, norm } = source.totals()
        const merge: Merge = {
          ...{ strategy, trim, exclude, staleWeight, outer, mergedElements, norm, number: rounds + 1, state: left },
          contributors: based.map(({ record, staleness }) => contributorOf(record, staleness)),
          from: from ? { seq: from.seq, hash: from.hash } : null,
        }
        return { kind: 'merge', metadata: version.metadata, merge, ...marks }
      },
    }
  }
}
