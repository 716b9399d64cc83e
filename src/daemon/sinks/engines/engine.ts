import { hasCode, quote, toWeightSyncError, WeightSyncError } from '../../../errors.js'
import type { OpenVersion } from '../../../node/daemon-api.js'
import type { Delivery, Sink, SinkNeeds } from '../../../node/sinks/sink.js'
import { nameVersion, shortId } from '../../../node/sinks/sink.js'
import { CHANGED, checkBase, checkStart, type Demands, demandsOf, RESTART, refusal } from './origin.js'
import type { EngineRoutes } from './routes.js'

/** An engine keeps its label while the daemon restarts, so all that the next daemon must know is in it. */
const LABEL = /^weightsync:(?<state>loading|\d+-\w+):(?<layout>\w*)-(?<digest>\w*)$/

const isAdapter = ({ version }: Delivery): boolean => version.files.includes('adapter_config.json')

/** One inference server, with one whole model and any number of adapters. It does one thing at a time. */
export class Engine implements Sink {
  readonly name: string
  readonly #routes: EngineRoutes
  readonly #needs: SinkNeeds
  /** The last of each model that loaded, to go back to. */
  readonly #good = new Map<string, Delivery>()
  readonly #serving = new Set<string>()
  readonly #demands = new WeakMap<Delivery, Demands>()
  /** Of each model's newest delivery. */
  readonly #newest = new Map<string, Demands>()
  /** Whether its weights may be a mix. It stays paused for as long. */
  #isDamaged = false
  #queue: Promise<unknown> = Promise.resolve()

  constructor(name: string, routes: EngineRoutes, needs: SinkNeeds) {
    this.name = name
    this.#routes = routes
    this.#needs = needs
  }

  isDown(model: string): boolean {
    return !this.#serving.has(model)
  }

  lastLoaded(model: string): Delivery | undefined {
    return this.#good.get(model)
  }

  async prepare(lease: OpenVersion, delivery: Delivery): Promise<void> {
    const demands = await demandsOf(lease, this.#newest.get(delivery.version.model))
    this.#demands.set(delivery, demands)
    this.#newest.set(delivery.version.model, demands)
  }

  async load(delivery: Delivery): Promise<void> {
    const { model, seq, id } = delivery.version
    if (this.#served(model)?.version.id === id) return
    await this.#inTurn(async () => {
      try {
        await (isAdapter(delivery) ? this.#loadAdapter(delivery) : this.#loadWhole(delivery))
      } catch (error) {
        if (hasCode(error, 'unreachable')) this.#serving.delete(model)
        throw error
      }
      this.#good.set(model, delivery)
      this.#serving.add(model)
    })
    const message = `${this.name} serves ${quote(model)} ${nameVersion(delivery.version)}.`
    this.#needs.log('info', 'engine', message, { model, seq, id, engine: this.name })
  }

  check(model: string): Promise<void> {
    return this.#inTurn(async () => {
      const served = this.#served(model)
      if (!served) return
      try {
        if (!(await this.#has(served))) throw refusal('It has restarted, or been given other weights.')
      } catch (error) {
        this.#serving.delete(model)
        throw error
      }
    })
  }

  drop(model: string): Promise<void> {
    return this.#inTurn(async () => {
      const good = this.#good.get(model)
      this.#good.delete(model)
      this.#newest.delete(model)
      this.#serving.delete(model)
      if (good && isAdapter(good) && (await this.#has(good))) await this.#routes.unloadAdapter(model)
    }).catch((error) => {
      const message = `${this.name} may still serve ${quote(model)}. ${toWeightSyncError(error).message}`
      this.#needs.node.report(new WeightSyncError('not_serving', message), { model })
    })
  }

  #served(model: string): Delivery | undefined {
    return this.#serving.has(model) ? this.#good.get(model) : undefined
  }

  #demandsOf(delivery: Delivery): Demands {
    return this.#demands.get(delivery) as Demands
  }

  #labelOf(delivery: Delivery): string {
    const { layout, digest } = this.#demandsOf(delivery)
    return `weightsync:${delivery.version.seq}-${shortId(delivery.version.id)}:${layout}-${digest}`
  }

  #whole(): Delivery | undefined {
    return [...this.#good.values()].find((good) => !isAdapter(good))
  }

  #inTurn(work: () => Promise<void>): Promise<void> {
    const done = this.#queue.then(work)
    this.#queue = done.catch(() => {})
    return done
  }

  async #has(delivery: Delivery): Promise<boolean> {
    if (!isAdapter(delivery)) return (await this.#routes.label()) === this.#labelOf(delivery)
    return !this.#isDamaged && (await this.#routes.adapters()).get(delivery.version.model) === delivery.folder
  }

  /** Fails unless the engine was started with what the version needs. */
  async #checkStart(delivery: Delivery, label: string): Promise<void> {
    const { state, layout, digest } = LABEL.exec(label)?.groups ?? {}
    const [demands, whole] = [this.#demandsOf(delivery), this.#whole()]
    const facts = digest && whole && this.#demandsOf(whole).digest === digest ? this.#demandsOf(whole).facts : undefined
    const isWhole = !isAdapter(delivery)
    if (isWhole && layout && layout !== demands.layout)
      throw refusal(`Its tensors' names or shapes differ from those that are loaded. ${RESTART}`)
    if (!demands.digest || demands.digest === digest) return
    const link = (isWhole ? delivery : whole)?.path
    await checkStart(this.#routes, demands, { isLabelled: state !== undefined, facts, link })
    if (isWhole && digest && !facts) throw refusal(CHANGED)
  }

  async #loadWhole(delivery: Delivery): Promise<void> {
    const { model } = delivery.version
    const good = this.#whole()
    if (good && good.version.model !== model) {
      const remedy = 'Say which model each engine gets: --engine KIND=URL#MODEL.'
      throw refusal(`It serves ${quote(good.version.model)} already. ${remedy}`)
    }
    const label = await this.#routes.label()
    const { state, layout = '', digest = '' } = LABEL.exec(label)?.groups ?? {}
    if (good && label !== this.#labelOf(good)) this.#serving.delete(model)
    this.#isDamaged ||= state === 'loading'
    // A daemon that was killed may have left it paused.
    if (label === this.#labelOf(delivery) && !this.#isDamaged) return this.#routes.resume()
    await this.#checkStart(delivery, label)
    const during = `weightsync:loading:${layout}-${digest}`
    const reload = async (next: Delivery): Promise<void> => {
      const wasDamaged = this.#isDamaged
      this.#isDamaged = true
      await this.#routes.reload(next, { during, done: this.#labelOf(next) }, wasDamaged)
      this.#isDamaged = false
      await this.#routes.resume()
    }
    await this.#routes.prepare?.(delivery, this.#demandsOf(delivery))
    this.#serving.delete(model)
    await this.#routes.pause()
    await reload(delivery).catch((error) =>
      this.#goBack(
        delivery,
        error,
        async (back) => {
          await this.#routes.prepare?.(back, this.#demandsOf(back))
          await reload(back)
        },
        'It stays paused, since its weights may be a mix. If this lasts, restart it.',
      ),
    )
  }

  async #loadAdapter(delivery: Delivery): Promise<void> {
    const { model } = delivery.version
    if (!delivery.folder) throw refusal('An adapter is loaded from a folder. Give the daemon --mirror DIR.')
    const label = await this.#routes.label()
    if (LABEL.exec(label)?.groups?.state === 'loading' || this.#isDamaged)
      throw refusal('It is paused, since its base model failed to load.')
    await checkBase(this.#routes, this.#demandsOf(delivery), this.#whole()?.version.model)
    const served = this.#served(model)
    if (!served || this.#demandsOf(served).digest !== this.#demandsOf(delivery).digest)
      await this.#checkStart(delivery, label)
    const load = ({ folder }: Delivery): Promise<void> => this.#routes.setAdapter(model, folder as string)
    this.#serving.delete(model)
    await load(delivery).catch((error) => this.#goBack(delivery, error, load, 'The adapter is not served.'))
  }

  /** Always fails, with the cause and with what the engine does now. */
  async #goBack(
    failed: Delivery,
    error: unknown,
    load: (delivery: Delivery) => Promise<void>,
    otherwise: string,
  ): Promise<never> {
    const { code, message } = toWeightSyncError(error)
    const { model, id } = failed.version
    const good = this.#good.get(model)
    const canGoBack = good && good.version.id !== id && code !== 'unreachable'
    if (
      canGoBack &&
      (await load(good).then(
        () => true,
        () => false,
      ))
    ) {
      this.#serving.add(model)
      throw refusal(`${message} It serves ${nameVersion(good.version)} again.`)
    }
    throw new WeightSyncError(code, `${message} ${otherwise}`)
  }
}
