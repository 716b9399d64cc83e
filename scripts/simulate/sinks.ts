// A daemon's mirror, engine or client: a copy of a model that follows by patches, lags, fails and hangs.
import type { AttachedClient, HostedModel, OpenVersion } from '../../src/node/daemon-api.js'
import type { SimulatedEnv } from './machine/env.js'
import type { Member } from './member.js'
import type { Truth, Weights } from './truth.js'
import { viewOf } from './view.js'

const RETRY_MS = 1500

export class Sink {
  readonly model: HostedModel
  readonly #member: Member
  readonly #truth: Truth
  readonly #env: SimulatedEnv
  readonly #client: AttachedClient
  #copy: { id: string; weights: Weights } | undefined
  #isBusy = false
  #isClosed = false

  constructor(member: Member, model: HostedModel, truth: Truth, env: SimulatedEnv) {
    this.model = model
    this.#member = member
    this.#truth = truth
    this.#env = env
    this.#client = model.attach({ isDaemons: true })
    model.addEventListener('version', () => void this.#follow())
    void this.#follow()
  }

  close(): void {
    this.#isClosed = true
    this.#client.close()
  }

  async #follow(): Promise<void> {
    if (this.#isBusy) return
    this.#isBusy = true
    let isLoaded = false
    do {
      await this.#env.wait((this.#member.plan.sinkMs ?? 0) * this.#env.random() ** 3)
      while (this.#member.sinkFault === 'hangs' && !this.#isClosed) await this.#env.wait(RETRY_MS)
      const { version } = this.model
      if (this.#isClosed || !version) break
      isLoaded = this.#member.sinkFault !== 'fails' && (await this.#load())
      if (isLoaded) continue
      this.#client.fails(version, 'The sink cannot load it.')
      await this.#env.wait(RETRY_MS)
    } while (!isLoaded || this.model.version?.id !== this.#copy?.id || this.#member.sinkFault)
    this.#isBusy = false
  }

  async #load(): Promise<boolean> {
    const version = await this.#member.attempt(`feeds a sink of ${this.model.name}`, async () => {
      const open = await this.model.open()
      try {
        // Later versions may go live meanwhile.
        await this.#env.wait((this.#member.plan.sinkMs ?? 0) * this.#env.random() ** 6)
        const weights = await this.#read(open)
        this.#truth.check(this.#member, { version: open.version, tensors: new Map(weights) })
        this.#copy = { id: open.version.id, weights }
        return open.version
      } finally {
        open.release()
      }
    })
    if (!version || this.#isClosed) return false
    this.#member.servedOf(version.model).push(version)
    this.#client.holds(version)
    return true
  }

  async #read(open: OpenVersion): Promise<Weights> {
    const copy = this.#copy
    this.#copy = undefined
    const changes = copy && (await open.changesSince(copy.id))
    if (!copy || !changes) return (await viewOf(open)).tensors as Weights
    const bufferOf = (name: string): ArrayBufferLike => copy.weights.get(name)?.data.buffer as ArrayBufferLike
    await changes(async ({ tensor: { name }, offset, length }, patch) => {
      const values = patch?.values ?? (await open.source.read(name, offset, length))
      if (!patch?.indices) return new Uint8Array(bufferOf(name)).set(values, offset)
      const units = new Uint32Array(values.buffer, values.byteOffset, patch.indices.length)
      const target = new Uint32Array(bufferOf(name), offset, length / 4)
      for (let at = 0; at < units.length; at++) target[patch.indices[at]] = units[at]
    })
    return copy.weights
  }
}
