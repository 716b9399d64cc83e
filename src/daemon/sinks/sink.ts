import type { Version } from '../../node/api.js'

/** A version, as it is handed to what serves it. */
export interface Delivery {
  version: Version
  /** The model's link in the mirror, and the folder behind it, which never changes. */
  path?: string
  folder?: string
  /** Equal for versions that an engine can swap without a restart. Only there for an engine. */
  architecture?: string
}

/** Something that must have a version before the node acks it. */
export interface Loader {
  /** As messages name it. */
  readonly name: string
  serves(model: string): Delivery | undefined
  /** The mirror keeps that folder, which it may read again. */
  lastLoaded(model: string): Delivery | undefined
  load(delivery: Delivery): Promise<void>
  /** Fails if it has lost what it was serving, as by a restart. */
  check?(model: string): Promise<void>
  /** The model has been deleted. */
  drop(model: string): Promise<void>
}
