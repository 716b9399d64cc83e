import { EventEmitter } from 'node:events'
import { hasCode, printable, toWeightSyncError, WeightSyncError } from '../../errors.js'
import {
  beats,
  type PieceRef,
  refOf,
  type SnapshotRecord,
  type VersionRecord,
  type VersionRef,
} from '../../history/records/model-records.js'
import { JobQueue } from '../../job-queue.js'
import type { ArchiveStatus, Problem } from '../api.js'
import type { Mesh } from '../mesh/mesh.js'
import type { Answer } from '../mesh/messages.js'
import { problemOf } from '../runtime/problems.js'
import type { BackgroundJob } from '../runtime/tasks.js'
import { briefly } from '../runtime/waiting.js'
import type { Bucket } from './bucket.js'
import { Catalogue } from './catalogue.js'
import { Objects } from './objects.js'
import { placeOf, Shelf } from './shelf.js'

/** Members come first, so a node that starts gives them so long to be found. */
export const START_MS = { members: 3000, look: 3000 }
/** Members tell each other what they find, so each looks less often the more there are. A writer tells them itself. */
const LOOK_MS = { alone: 5000, withWriter: 6, most: 300_000 }
/** A read is tried again within this, so its failure stands no longer. */
const READ_FAULT_MS = 60_000

/** Why an index is empty, if it is not for being new. */
export async function wrongMeshIn(objects: Objects, mesh: string): Promise<WeightSyncError | undefined> {
  const [other] = await objects.otherMeshes()
  const holds = `The archive ${printable(objects.location)} holds nothing of mesh ${mesh}, and has mesh ${other}.`
  return other ? new WeightSyncError('wrong_mesh', `${holds} To read that one, use a ticket of it.`) : undefined
}

/** A passive member. It is looked at now and then, and answers for its records and pieces as a member does. */
export class Archive extends EventEmitter<{ looked: [] }> {
  readonly objects: Objects
  readonly catalogue: Catalogue
  /** Until the first look has ended, well or not, or has taken too long to wait for. */
  isStarting = true
  /** Of the copies that are under way. */
  pendingBytes = 0
  readonly #needs: Mesh
  readonly #polling: BackgroundJob
  /** Whatever reads or changes the index takes its turn here, so that a listing undoes no change. */
  readonly #queue = new JobQueue()
  /** By what failed. */
  readonly #faults = new Map<string, { problem: Problem; until: number }>()
  #heads = new Map<string, VersionRecord>()
  #nextLook: Promise<void> | undefined
  #looked: { at: number; date: number; isWell: boolean } | undefined

  constructor(needs: Mesh, bucket: Bucket) {
    super()
    this.#needs = needs
    this.objects = new Objects({ ...needs, bucket, mesh: needs.authority.mesh })
    this.catalogue = new Catalogue({ ...needs, objects: this.objects })
    this.#polling = needs.tasks.job(() => this.#poll())
  }

  /** Whether the last look read its index. */
  get isInReach(): boolean {
    return this.#looked?.isWell ?? false
  }

  start(): void {
    const { clock, tasks, changes, neighbours } = this.#needs
    const settled = changes.until(() => neighbours.settled || undefined, tasks.signal)
    const begin = async (): Promise<void> => {
      await briefly(clock, START_MS.members, settled)
      await briefly(clock, START_MS.look, this.look())
      this.isStarting = false
      changes.notify()
      this.#polling.within(LOOK_MS.alone)
    }
    tasks.spawn(begin())
  }

  /** Reads the index anew. Calls that wait for their turn share one reading. */
  look(): Promise<void> {
    const begin = (): Promise<void> => {
      this.#nextLook = undefined
      return this.#look()
    }
    // A job may begin before `run` returns.
    this.#nextLook ??= Promise.resolve().then(() => this.#queue.run(begin))
    return this.#nextLook
  }

  change<T>(work: (catalogue: Catalogue) => Promise<T>): Promise<T> {
    return this.#queue.run(() =>
      work(this.catalogue).finally(() => {
        this.#heads = this.catalogue.heads()
      }),
    )
  }

  models(): string[] {
    return [...this.#heads.keys()].filter((model) => this.headOf(model))
  }

  headOf(model: string): VersionRecord | undefined {
    const { authority, deletions } = this.#needs
    const head = this.#heads.get(model)
    return head && authority.mayBeHead(head) && !deletions.covers(head) ? head : undefined
  }

  shelfOf(version: VersionRecord): Shelf {
    const needs = { objects: this.objects, authority: this.#needs.authority }
    return new Shelf(needs, placeOf(version), (error) => this.#readFailed(version.model, error))
  }

  /** Gives none after a failure, which must not keep the node from what members have. */
  async versions(model: string, from: VersionRef, count: number): Promise<VersionRecord[]> {
    return (await this.#read(model, (shelf) => shelf.versions(from, count)).catch(() => undefined)) ?? []
  }

  async snapshots(model: string, upTo = this.headOf(model)?.seq ?? 0): Promise<SnapshotRecord[]> {
    return (await this.#read(model, (shelf) => shelf.snapshots(upTo)).catch(() => undefined)) ?? []
  }

  /** One that is damaged counts as gone, so that another route is tried. */
  async piece(model: string, piece: PieceRef): Promise<{ body: Answer<'piece'>; tail: Uint8Array }> {
    try {
      const tail = await this.#read(model, (shelf) => shelf.piece(piece))
      return { body: { answer: tail ? 'raw' : 'gone' }, tail: tail ?? new Uint8Array() }
    } catch (error) {
      if (!hasCode(error, 'gone', 'damaged', 'busy')) throw error
      return { body: { answer: error.code === 'busy' ? 'busy' : 'gone' }, tail: new Uint8Array() }
    }
  }

  /** Shows why something fails, until it is called with no error. Each cause is reported once. */
  setFault(what: string, cause: unknown, { model, ms = Infinity }: { model?: string; ms?: number } = {}): void {
    const { clock, problems } = this.#needs
    if (cause === undefined) return void this.#faults.delete(what)
    const { code, message } = toWeightSyncError(cause)
    const about = model === undefined ? {} : { model }
    const same = this.#standing().find((problem) => problem.code === code)
    const { time } = same ?? problems.report(cause, about)
    this.#faults.set(what, { problem: { ...problemOf(code, message, 0, about), time }, until: clock.now() + ms })
  }

  status(): ArchiveStatus {
    const { identity, store, deletions } = this.#needs
    const own = [...store.histories.values()].flatMap(({ head }) => (head && !deletions.covers(head) ? head : []))
    const names = new Set([...this.models(), ...own.map(({ model }) => model)])
    const models = [...names].filter(identity.follows, identity).map((model) => {
      const [there, here] = [this.headOf(model), own.find((head) => head.model === model)]
      const head = there ? refOf(there) : null
      return [model, { head, lag: here && beats(refOf(here), head) ? Math.max(1, here.seq - (head?.seq ?? 0)) : 0 }]
    })
    return {
      location: this.objects.location,
      problem: this.#standing()[0] ?? null,
      lookedAt: this.#looked ? new Date(this.#looked.date).toISOString() : null,
      models: Object.fromEntries(models),
      lackingRules: this.catalogue.standing().filter((decision) => !this.catalogue.has(decision)).length,
      pendingBytes: this.pendingBytes,
      traffic: { ...this.objects.traffic },
    }
  }

  #standing(): Problem[] {
    for (const [what, { until }] of this.#faults) if (until < this.#needs.clock.now()) this.#faults.delete(what)
    return [...this.#faults.values()].map(({ problem }) => problem)
  }

  async #poll(): Promise<void> {
    const { clock, identity, noticeboard } = this.#needs
    this.#polling.within(LOOK_MS.alone)
    const online = noticeboard.online()
    const writers = online.filter(({ peer }) => noticeboard.roleOf(peer) === 'writer').length
    // A writer must soon hear of another that it reaches only through the archive.
    const turns =
      identity.role === 'writer' ? 1 + writers : (1 + online.length) * (writers > 0 ? LOOK_MS.withWriter : 1)
    const every = Math.min(LOOK_MS.most, LOOK_MS.alone * turns)
    const isDue = !this.#looked || clock.now() - this.#looked.at > every - LOOK_MS.alone
    if (isDue) await this.look().catch(() => {})
  }

  async #look(): Promise<void> {
    const { clock, authority, changes } = this.#needs
    let isWell = false
    try {
      await this.catalogue.read()
      this.#heads = this.catalogue.heads()
      const { faults, isEmpty } = this.catalogue
      this.setFault('index', isEmpty ? await wrongMeshIn(this.objects, authority.mesh) : faults[0])
      isWell = true
    } catch (error) {
      this.setFault('index', error)
      throw error
    } finally {
      this.#looked = { at: clock.now(), date: clock.date(), isWell }
      this.isStarting = false
      this.emit('looked')
      changes.notify()
    }
  }

  async #read<T>(model: string, work: (shelf: Shelf) => Promise<T>): Promise<T | undefined> {
    const head = this.headOf(model)
    try {
      return head && (await work(this.shelfOf(head)))
    } catch (error) {
      this.#readFailed(model, error)
      throw error
    }
  }

  #readFailed(model: string, error: unknown): void {
    this.setFault(`read ${model}`, error, { model, ms: READ_FAULT_MS })
  }
}
