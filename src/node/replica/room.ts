import type { Reservation } from '../../history/store/reservation.js'

export interface Intent {
  /** Begins the message of a refusal. */
  purpose: string
  /** The version that is on its way. */
  incoming?: { model: string; modelBytes: number }
  /** Whether what is stored will be needed until a later snapshot is made, as a delta is. */
  needsSnapshot: boolean
}

/** Hands out room in the store so that a node can always make its next snapshot. upkeep/ has the real one. */
export interface Room {
  reservation(intent: Intent): Reservation
  /** Whether so many bytes of deltas fit as the store is now, with no snapshot made for their sake. */
  fits(bytes: number, modelBytes: number): Promise<boolean>
}
