import type { Delivery } from '../../../node/sinks/sink.js'
import type { TensorSpec } from '../../../weights/tensors/layout.js'
import type { StartFacts } from './start-files.js'

/** What a version says of its model. */
export interface Contents {
  tensors: readonly TensorSpec[]
  facts: StartFacts
}

/** The steps of an update, in one engine's own routes. */
export interface EngineRoutes {
  /** The text that the engine keeps as its weights' version, and forgets when it restarts. */
  label(): Promise<string>
  /** The folder or the Hub's id that it started on, and the names that it serves that under. */
  origin(): Promise<{ place: string; names: string[] }>
  /** Those of `START_FILES` that it started on, if it can send them itself. */
  startFiles?(): Promise<Map<string, Uint8Array>>
  startedBefore?(date: number): Promise<boolean>
  /** What can be done, and can fail, while it serves. It comes before each `reload`. */
  prepare?(delivery: Delivery, contents: Contents): Promise<void>
  /** Holds all requests back until `resume`, and refuses none. Those that were running then compute their state anew. */
  pause(): Promise<void>
  resume(): Promise<void>
  /**
   * Replaces all weights of a paused engine, leaves no cache of the old ones, and ends with `labels.done`.
   * `isDamaged` says that the last attempt may have stopped halfway.
   */
  reload(delivery: Delivery, labels: { during: string; done: string }, isDamaged: boolean): Promise<void>
  /** Each adapter's folder, by name. */
  adapters(): Promise<Map<unknown, unknown>>
  /** Whether or not the name is in use. */
  setAdapter(name: string, folder: string): Promise<void>
  unloadAdapter(name: string): Promise<void>
}

const SWAP_TRIES = 20

/**
 * For an engine that loads no adapter under a name that is in use. It takes such calls in turn, and a request for the
 * name waits behind them, so the load is sent without waiting for the unload. It is repeated if it loses its turn.
 */
export async function swapAdapter(
  routes: Pick<EngineRoutes, 'adapters' | 'unloadAdapter'>,
  name: string,
  folder: string,
  load: () => Promise<unknown>,
): Promise<void> {
  for (let left = SWAP_TRIES; ; left--) {
    const loaded = (await routes.adapters()).get(name)
    if (loaded === folder) return
    const results = await Promise.allSettled([loaded !== undefined && routes.unloadAdapter(name), load()])
    const errors = results.flatMap((each) => (each.status === 'rejected' ? each.reason : []))
    const fatal = errors.find(({ message }) => left === 0 || !/already (been )?loaded/.test(message))
    if (fatal || left === 0) throw fatal ?? new Error('It does not list the adapter that it has loaded.')
  }
}
