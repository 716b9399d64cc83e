import { EventEmitter } from 'node:events'
import { type SnapshotRecord, snapshotDueAt } from '../../history/records/model-records.js'
import { idOf } from '../../history/records/record.js'
import type { Following } from '../follow/following.js'
import { newestVouched } from '../replica/position.js'
import type { BackgroundJob } from '../runtime/tasks.js'
import type { Snapshots } from './snapshots.js'

const KEPT_OFFERS = 3

interface SignaturesNeeds extends Following {
  snapshots: Snapshots
}

/** Gets a writer's signature for the snapshots that this node makes, so that joiners accept them from it. */
export class Signatures extends EventEmitter<{ changed: [] }> {
  readonly #needs: SignaturesNeeds
  readonly #seeking: BackgroundJob
  /** Fetched as soon as a member has them, since it may have left by the time that this node's copy is made. */
  #offers: SnapshotRecord[] = []
  #answered = ''

  constructor(needs: SignaturesNeeds) {
    super()
    this.#needs = needs
    this.#seeking = needs.tasks.job(async () => {
      await this.#vouch()
      await this.#fetch()
      await this.#adopt()
    })
    needs.snapshots.on('changed', () => this.seek())
  }

  /** Call it when members may have new signatures. */
  seek(): void {
    if (this.#lacking().length > 0) this.#seeking.now()
  }

  /** The `seq` of each snapshot, made or due, that is newer than any which joiners accept. */
  #lacking(): number[] {
    const { authority, history } = this.#needs
    const vouched = newestVouched(history, authority)
    const made = [...history.snapshots.values()].map(({ version }) => version.seq)
    return [...made, history.head?.delta ? snapshotDueAt(history.head) : 0].filter((seq) => seq > vouched)
  }

  /** A writer's head may rest on a snapshot that it took from one who has since lost the role. */
  async #vouch(): Promise<void> {
    const { authority, identity, replica, history } = this.#needs
    const snapshot = history.head && history.route(idOf(history.head))?.snapshot
    if (identity.role !== 'writer' || !snapshot || authority.vouchesFor(snapshot)) return
    const { model, version, pieces } = snapshot
    const { credential } = identity
    const signed = await replica.sign<SnapshotRecord>({ type: 'snapshot', model, version, pieces, credential })
    if (await history.replaceSnapshot(signed)) this.emit('changed')
  }

  async #fetch(): Promise<void> {
    const {
      authority,
      suppliers,
      records,
      history: { model },
    } = this.#needs
    const lacking = this.#lacking().filter((seq) => !this.#offers.some(({ version }) => version.seq === seq))
    const newestOf = (peer: string): number => suppliers.newestSnapshot(peer, model)
    const peers = suppliers.of(model).filter((peer) => newestOf(peer) >= Math.min(...lacking))
    const question = JSON.stringify([lacking, authority.roster?.counter, [...new Set(peers.map(newestOf))].sort()])
    if (peers.length === 0 || question === this.#answered) return
    const offers = await records.snapshots(
      model,
      peers.sort((a, b) => newestOf(b) - newestOf(a)),
    )
    if (offers.length === 0) return
    this.#answered = question
    const byVersion = new Map([...this.#offers, ...offers].map((offer) => [offer.version.id, offer]))
    this.#offers = [...byVersion.values()].sort((a, b) => b.version.seq - a.version.seq).slice(0, KEPT_OFFERS)
  }

  async #adopt(): Promise<void> {
    const { authority, history } = this.#needs
    this.#offers = this.#offers.filter((offer) => authority.vouchesFor(offer))
    for (const offer of this.#offers) {
      const own = history.snapshots.get(offer.version.id)
      if (own && !authority.vouchesFor(own) && (await history.replaceSnapshot(offer))) this.emit('changed')
    }
  }
}
