import { quote, toWeightSyncError, WeightSyncError } from '../../errors.js'
import { parsePayload } from '../../framing/payload.js'
import { nameOf } from '../../history/content/replay.js'
import { checkName } from '../../history/folder/paths.js'
import { MAX_MODELS, type Position } from '../../history/records/member-records.js'
import type { VersionRef } from '../../history/records/model-records.js'
import type { Responder } from '../../streams/handler.js'
import type { Notice } from '../members/directory.js'
import type { Link } from '../mesh/link.js'
import type { Request } from '../mesh/messages.js'
import type { ModelParts } from '../model-parts.js'
import type { Network } from '../network.js'
import { hashPayload } from '../publish/push-proposal.js'
import { Chore } from '../runtime/waiting.js'
import { MeshModel } from './mesh-model.js'

const REVIEW_EVERY_MS = 2000

/** The models of a node, and the way from the network's events to each. */
export class Models {
  readonly #network: Network
  readonly #models = new Map<string, MeshModel>()
  readonly #parts = new Map<string, ModelParts>()

  constructor(network: Network) {
    this.#network = network
    const { core, exchange } = network
    exchange.handle('head', (request, { from, tail }) => {
      this.#heard(from, request, tail)
      return { body: {} }
    })
    exchange.handle('offer', async ({ contribution, attempt }) => ({
      body: { receipt: await this.#held(contribution.model).intake.offer(contribution, attempt) },
    }))
    exchange.handle('receipt', async ({ receipt }) => {
      await this.#held(receipt.model).learner.take(receipt)
      return { body: {} }
    })
    exchange.handle('round', ({ model }) => ({ body: this.#partsOf(model).merger.view() }))
    core.store.pieces.onDamage = (hash) => this.#damaged(hash)
    // Members go offline, and routes to them appear, with no event of their own.
    const review: Chore = new Chore(core, async () => {
      review.within(REVIEW_EVERY_MS)
      for (const parts of this.#followed()) parts.review()
    })
    review.within(REVIEW_EVERY_MS)
  }

  get parts(): ModelParts[] {
    return [...this.#parts.values()]
  }

  async load(): Promise<void> {
    const { core } = this.#network
    for (const model of [...core.store.histories.keys()]) if (core.follows(model)) await this.#partsOf(model).load()
  }

  get(name: string): MeshModel {
    const known = this.#models.get(name)
    if (known) return known
    checkName(name, 'model')
    if (this.#models.size >= 4 * MAX_MODELS)
      throw new WeightSyncError('too_large', `A node can hold ${MAX_MODELS} models.`)
    const model = new MeshModel(this.#network, name, (parts) => this.#parts.set(name, parts))
    this.#models.set(name, model)
    return model
  }

  positions(): Position[] {
    return this.#followed()
      .map((parts) => parts.position())
      .filter(({ head, problem }) => head || problem)
      .slice(0, MAX_MODELS)
  }

  onNotice(notice: Notice): void {
    if (notice.type === 'roster') for (const parts of this.#followed()) parts.follower.retry()
    if (notice.type === 'policy') this.#parts.get(notice.model)?.merger.review()
    if (notice.type !== 'report' || notice.author === this.#network.core.peer) return
    for (const { model, head } of notice.positions)
      if (head && this.#network.core.follows(model)) this.#partsOf(model).review(head)
  }

  onLink(link: Link): void {
    for (const parts of this.#followed()) {
      parts.announcer.tell(link)
      parts.follower.retry()
      parts.upkeep.repair()
      parts.learner.review()
    }
  }

  async push(bytes: Uint8Array, peer: string): ReturnType<Responder['push']> {
    const payload = parsePayload(bytes)
    const { model } = payload
    try {
      const { seq, id } = await this.get(model).takePush(payload, { peer, hash: await hashPayload(bytes) })
      return { version: { model, seq, id } }
    } catch (cause) {
      const error = toWeightSyncError(cause)
      return { error, version: error.code === 'pending' ? { model, ...(error.details as VersionRef) } : null }
    }
  }

  #followed(): ModelParts[] {
    return this.parts.filter(({ replica }) => this.#network.core.follows(replica.model))
  }

  #partsOf(name: string): ModelParts {
    this.get(name)
    return this.#parts.get(name) as ModelParts
  }

  #held(name: string): ModelParts {
    const parts = this.#parts.get(name)
    if (parts && this.#network.core.follows(name)) return parts
    throw new WeightSyncError('unavailable', `${this.#network.core.peer} does not hold model ${quote(name)}.`)
  }

  #heard(from: string, { counter, position, version, pieces = [] }: Request<'head'>, tail: Uint8Array): void {
    const { core, board } = this.#network
    const member = board.members.get(from)
    if (!member) return
    board.place(member, position, counter)
    core.changes.notify()
    if (!position.head || !core.follows(position.model)) return
    const given = new Map<string, Uint8Array>()
    let offset = 0
    for (const { hash, size } of pieces) {
      given.set(hash, new Uint8Array(tail.subarray(offset, offset + size)))
      offset += size
    }
    const parts = this.#partsOf(position.model)
    parts.follower.review(version && { version, pieces: given })
    parts.upkeep.adopt()
  }

  #damaged(hash: string): void {
    const { core } = this.#network
    const owners = core.store.missing().filter(({ pieces }) => pieces.some((piece) => piece.hash === hash))
    const of = owners.length > 0 ? ` of ${nameOf(owners[0].version)}` : ''
    const message = `The stored piece ${hash.slice(0, 12)}${of} is damaged or missing. It will be fetched again from a member that has it.`
    core.report(new WeightSyncError('damaged', message), owners.length > 0 ? { model: owners[0].version.model } : {})
    for (const { version } of owners) this.#parts.get(version.model)?.upkeep.repair()
  }
}
