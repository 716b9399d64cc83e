import type { PieceRef } from '../../history/records/model-records.js'
import type { Reservation } from '../../history/store/reservation.js'
import type { Store } from '../../history/store/store.js'
import { withSignals } from '../runtime/waiting.js'
import { Transfer, type TransferNeeds, type TransferPlan } from './transfer.js'

interface TransfersNeeds extends TransferNeeds {
  stopped: AbortSignal
  store: Pick<Store, 'reservation'>
}

/** The transfers that a node has under way. */
export class Transfers {
  readonly #needs: TransfersNeeds
  readonly #running = new Set<Transfer>()

  constructor(needs: TransfersNeeds) {
    this.#needs = needs
  }

  isFetching(model: string): boolean {
    return [...this.#running].some((transfer) => transfer.model === model && transfer.isFetching)
  }

  /** Runs `work` beside a transfer, and ends that and releases the reservation however it goes. */
  async run<T>(
    plan: TransferPlan,
    reservation: Reservation,
    work: (transfer: Transfer) => Promise<T>,
    signal = this.#needs.stopped,
  ): Promise<T> {
    const transfer = new Transfer(this.#needs, plan, reservation, signal)
    this.#running.add(transfer)
    try {
      await transfer.fetch()
      return await work(transfer)
    } finally {
      this.#running.delete(transfer)
      await transfer.close()
      await reservation.release()
    }
  }

  /** Brings back as many of these as it can, from whoever follows the model. */
  fetchMissing(model: string, pieces: PieceRef[], callers?: AbortSignal): Promise<void> {
    const { stopped, store, suppliers } = this.#needs
    const plan = { model, pieces, suppliers: () => suppliers.of(model), direct: true }
    const work = async (transfer: Transfer): Promise<void> => {
      const outcomes = await Promise.allSettled(pieces.map((piece) => transfer.stored([piece])))
      await this.#needs.pieces.sync()
      for (const outcome of outcomes) if (outcome.status === 'rejected') throw outcome.reason
    }
    return withSignals([stopped, callers], (signal) => this.run(plan, store.reservation('A repair'), work, signal))
  }
}
