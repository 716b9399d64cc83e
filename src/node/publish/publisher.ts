import { hasCode, quote, WeightSyncError } from '../../errors.js'
import type { Payload } from '../../framing/payload.js'
import { beats, describe, type VersionRecord } from '../../history/records/model-records.js'
import { lacksMemory } from '../../weights/memory/ledger.js'
import { parseCastDType } from '../../weights/tensors/cast.js'
import { orderTrap } from '../../weights/tensors/fit.js'
import type { TensorSource } from '../../weights/tensors/source.js'
import type { AckOptions, Published, PublishOptions, VersionSelector } from '../api.js'
import type { Following } from '../follow/following.js'
import type { Opened } from '../replica/holder.js'
import { toVersion } from '../replica/public-version.js'
import { withSignals } from '../runtime/waiting.js'
import type { Acks } from './acks.js'
import { proposeRollback, proposeWeights } from './call-proposal.js'
import { nextFiles } from './next-files.js'
import { lackOf } from './predecessor.js'
import type { Propose } from './proposal.js'
import { proposePush } from './push-proposal.js'
import { type Push, RecentPushes } from './recent-pushes.js'
import { checkMaxLag, resumedBy } from './training-line.js'
import type { VersionMaker } from './version-maker.js'

const CATCH_UP_MS = 60_000
const SETTLE_MS = 3000
/** A member that is alone dials again within this. */
const HEAR_MS = 30_000
const OTHER_WORK_MS = 10_000
const LOOK_MS = 10_000

type Options = AckOptions & Pick<PublishOptions, 'expect' | 'newLayout'> & { signal: AbortSignal }

interface PublisherNeeds extends Following {
  maker: VersionMaker
  acks: Acks
}

const unheard = (cause: string): WeightSyncError =>
  new WeightSyncError(
    'unreachable',
    `${cause} A new version could lose to those that the mesh has. Start a member, or this node with --via and a member's address. If no version of the model is left anywhere, publish with --expect 0.`,
  )

/** A publish, a rollback or a push from end to end: catch up, make the version, and wait for those who should have it. */
export class Publisher {
  readonly #needs: PublisherNeeds
  readonly #pushes: RecentPushes

  constructor(needs: PublisherNeeds) {
    this.#needs = needs
    this.#pushes = new RecentPushes(needs.replica.history)
  }

  async publish(
    source: TensorSource,
    options: PublishOptions & Options & { since?: string },
    rereadable: boolean,
  ): Promise<Published> {
    const { maxLag } = options
    checkMaxLag(maxLag)
    let isUnread = true
    const read: TensorSource['read'] = (...range) => {
      isUnread = false
      return source.read(...range)
    }
    const patch: TensorSource['patch'] = async (...place) => {
      isUnread = false
      return source.patch?.(...place)
    }
    const sums = async () => source.sums?.() ?? new Map()
    const fitTo = proposeWeights({ layout: source.layout, read, patch, sums }, options)
    let names = {}
    const propose: Propose = async (head, follows) => {
      if (options.partial && !head) throw follows ? lackOf(follows, this.#needs) : this.#needs.replica.lackOfHead()
      const { missing, unexpected, ...proposal } = fitTo(head)
      names = { missing, unexpected }
      const next = { layout: proposal.source.layout, given: source.layout, dtype: parseCastDType(options.dtype) }
      const { stored } = this.#needs
      const resumes = options.resumes === undefined ? undefined : await resumedBy(this.#needs, options.resumes)
      return {
        ...proposal,
        facts: () => ({ ...proposal.facts(), ...(resumes && { resumes }) }),
        ...(await nextFiles(follows?.files ?? [], stored.reader(options.signal), next, options)),
        base: proposal.source.layout === head?.source.layout ? undefined : await this.#openBase(options),
      }
    }
    return { ...(await this.#publish(propose, options, { rereadable, maxLag, isUnread: () => isUnread })), ...names }
  }

  async rollback(selector: VersionSelector, options: Options): Promise<Published> {
    const { identity, replica } = this.#needs
    identity.requireRole('writer', 'roll back')
    const onBytes = (done: number, total: number): void => options.onProgress?.({ phase: 'rebuild', done, total })
    const old = await replica.open(await replica.history.branch.resolve(selector), { signal: options.signal, onBytes })
    const propose: Propose = async (head) => proposeRollback(old, head)
    return this.#publish(
      propose,
      { ...options, newLayout: true },
      { rereadable: true, afterwards: old.release },
    ).finally(old.release)
  }

  /** The same bytes make one version at most. A repeat of the push that made the head gives the head. */
  push(payload: Payload, push: Push, signal: AbortSignal): Promise<Published> {
    const { model } = this.#needs.replica
    const propose: Propose = async (head) => {
      if (head?.version.push?.hash === push.hash) return head.version
      const made = await this.#pushes.versionOf(push)
      if (!made) {
        const proposal = await proposePush(payload, push, head, { clock: this.#needs.clock, signal })
        const trap =
          head && payload.kind === 'checkpoint' && payload.format === 1 && orderTrap(head.source.layout.tensors)
        if (trap) this.#needs.problems.report(new WeightSyncError('layout_mismatch', trap), { model })
        return proposal
      }
      throw new WeightSyncError(
        'head_moved',
        `This push has made ${describe(model, made)} already, and the head has moved on since. Nothing was changed. To go back to those weights, roll back, or push them with another step.`,
        { details: { made } },
      )
    }
    return this.#publish(propose, { signal }, { rereadable: true })
  }

  /** A training loop names its base at every step. So once the model has a version, one that has gone is no failure. */
  async #openBase({ base, signal }: Pick<PublishOptions, 'base'> & Options): Promise<Opened | undefined> {
    if (base === undefined) return undefined
    const { bases, replica, problems } = this.#needs
    try {
      return await bases.open(await bases.resolve(base), signal)
    } catch (error) {
      if (!replica.history.head || !hasCode(error, 'not_found', 'gone', 'damaged', 'over_budget')) throw error
      const message = `The next version of ${quote(replica.model)} goes without its base. ${error.message}`
      problems.report(new WeightSyncError(error.code, message), { model: replica.model })
      return undefined
    }
  }

  async #publish(
    propose: Propose,
    options: Options,
    {
      rereadable,
      maxLag,
      isUnread,
      afterwards,
    }: { rereadable: boolean; maxLag?: number; isUnread?(): boolean; afterwards?(): void },
  ): Promise<Published> {
    const { clock, identity, replica, follower, maker, acks } = this.#needs
    const { signal, expect, newLayout, onProgress } = options
    identity.requireRole('writer', 'publish')
    identity.requireFollowed(replica.model)
    // With the store in memory nothing else waits for the event loop, so a loop of publishes would starve it.
    await clock.nextTurn()
    await this.catchUp(signal, expect)
    const audience = acks.audienceOf(options, undefined, maxLag)
    const onBytes = onProgress && ((done: number, total: number): void => onProgress({ phase: 'encode', done, total }))
    const make = (): Promise<VersionRecord> =>
      maker.make(propose, { signal, expect, newLayout, rereadable, onBytes, ahead: () => follower.ahead })
    const version = await make().catch(async (error: unknown) => {
      if (!lacksMemory(error) || !(rereadable || isUnread?.())) throw error
      await this.#waitForMemory(Number((error as WeightSyncError).details.shortfall), signal)
      return make()
    })
    afterwards?.()
    return {
      ...toVersion(version),
      acks: audience ? await acks.waitFor(version, audience, options) : [],
      missing: [],
      unexpected: [],
      superseded: replica.takeLost(),
    }
  }

  /**
   * Memory comes back by itself from a copy that is being fetched, from other work that is under way, such as a merge
   * of another model, and from a client or a mirror that is still reading an earlier version.
   */
  #waitForMemory(shortfall: number, signal: AbortSignal): Promise<void> {
    const { memory, serving, clients, follower } = this.#needs
    const [{ attempt }, enough] = [follower, memory.promisedBytes - shortfall]
    const hasEnded = (): boolean =>
      attempt ? follower.attempt !== attempt : enough < 0 || memory.promisedBytes <= enough
    const isRead = (): boolean =>
      !clients.hasAny || !!clients.failure || clients.slowest?.seq === serving.live?.version.seq
    return this.#wait(attempt ? CATCH_UP_MS : OTHER_WORK_MS, () => hasEnded() && isRead(), signal)
  }

  /** A version built on a head that is about to be overtaken would lose. A head that cannot be had is not waited for. */
  async catchUp(signal: AbortSignal, expect?: VersionSelector): Promise<void> {
    const { neighbours, archive, replica, follower } = this.#needs
    await this.#wait(SETTLE_MS, () => neighbours.settled, signal)
    await this.#wait(LOOK_MS, () => !archive?.isStarting, signal)
    if (expect === undefined) await this.#hearFromMesh(signal)
    const aim = follower.best
    await this.#wait(CATCH_UP_MS, () => !aim || !beats(aim, replica.headRef) || !follower.isHopeful, signal)
    const { best, ahead } = follower
    if (replica.headRef || ahead.length > 0 || expect !== undefined) return
    if (best) throw unheard(`A member reports ${describe(replica.model, best)}, whose record this node could not get.`)
    if (archive?.catalogue.hasUnreadHead(replica.model))
      throw unheard(`The archive names a head of ${quote(replica.model)}, whose record is missing or damaged.`)
  }

  /** A node with no history cannot tell a new model from one that it has lost, unless it began as the mesh's only member. */
  async #hearFromMesh(signal: AbortSignal): Promise<void> {
    const { tasks, changes, store, rules, noticeboard, neighbours, sync, rollCall, follower, archive } = this.#needs
    if (rules.beganAlone || [...store.histories.values()].some(({ head }) => head)) return
    // The member that told of a head may have been revoked and forgotten since.
    const hasReport = (): boolean => noticeboard.others().some(({ report }) => report)
    // An archive that is empty may be the wrong one, and one that is out of reach may have what the members lack.
    const isTold = (): boolean =>
      archive?.isInReach ? hasReport() || !archive.catalogue.isEmpty : hasReport() && (!archive || !!follower.best)
    const hasHeard = (): boolean => follower.ahead.length > 0 || isTold()
    await this.#wait(HEAR_MS, hasHeard, signal)
    if (!hasHeard()) {
      const { problem } = archive?.status() ?? {}
      const cause =
        problem?.message ??
        `It has heard from no member since it started${archive ? ', and its archive is empty' : ''}.`
      throw unheard(`This node has no history. ${cause}`)
    }
    // The first to answer may be as new as this node, and know no more.
    let hasLooked = false
    const looking = neighbours.search.look().then(() => {
      hasLooked = true
      changes.notify()
    })
    tasks.spawn(looking)
    await this.#wait(LOOK_MS, () => hasLooked || follower.best !== undefined, signal)
    await sync.compareAll()
    // Neighbours that it has only just met may have yet to announce their heads.
    await rollCall.survey({ mayShare: noticeboard.far().length === 0 })
  }

  /** Gives up quietly after `ms`. */
  async #wait(ms: number, isReady: () => boolean, signal: AbortSignal): Promise<void> {
    const { clock, changes } = this.#needs
    if (isReady()) return
    const deadline = { clock, ms, error: () => new Error('Publishing without waiting any longer.') }
    await withSignals([signal], (waiting) => changes.until(() => isReady() || undefined, waiting), deadline).catch(() =>
      signal.throwIfAborted(),
    )
  }
}
