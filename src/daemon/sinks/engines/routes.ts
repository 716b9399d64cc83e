import type { Delivery } from '../../../node/sinks/sink.js'

/** The steps of an update, in one engine's own routes. */
export interface EngineRoutes {
  /** The text that the engine keeps as its weights' version, and forgets when it restarts. */
  label(): Promise<string>
  /** What can fail without disturbing it. */
  prepare?(): Promise<void>
  /** Holds requests back until `resume`. */
  pause(): Promise<void>
  resume(): Promise<void>
  /**
   * Replaces all weights of a paused engine, leaves no cache of the old ones, and ends with `labels.done`.
   * `isDamaged` says that the last attempt may have stopped halfway.
   */
  reload(delivery: Delivery, labels: { during: string; done: string }, isDamaged: boolean): Promise<void>
  /** Each adapter's folder, by name. */
  adapters(): Promise<Map<unknown, unknown>>
  /** Under a name that is not in use. */
  loadAdapter(name: string, folder: string): Promise<void>
  unloadAdapter(name: string): Promise<void>
}
