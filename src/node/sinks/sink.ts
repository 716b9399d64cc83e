import type { Version, VersionRef } from '../api.js'
import type { HostedNode, OpenVersion } from '../daemon-api.js'

export const shortId = (id: string): string => id.slice(0, 12)

export const nameVersion = ({ seq, id }: VersionRef): string => `version ${seq} (${shortId(id)})`

/** What a file of a version's weights says of it. */
export function fileFactsOf({
  model,
  metadata,
  step,
}: Version): Pick<Version, 'model' | 'metadata'> & { step?: bigint } {
  return { model, metadata, step: step === undefined ? undefined : BigInt(step) }
}

/** A version, as it is handed to what serves it. */
export interface Delivery {
  version: Version
  /** The model's link in the mirror, and the folder behind it, which never changes. */
  path?: string
  folder?: string
}

export interface SinkNeeds {
  node: Pick<HostedNode, 'freeDisk' | 'report'>
  /** The data folder. */
  dir: string
  log(
    level: 'debug' | 'info' | 'warn' | 'error',
    event: string,
    message: string,
    fields?: Record<string, unknown>,
  ): void
  /** Aborts when the node stops. */
  signal: AbortSignal
}

/** Where versions go: the mirror, an engine or a command. The node acks a version once all of them have it. */
export interface Sink {
  /** As messages name it. */
  readonly name: string
  /** It only hears of a version, after the ack or the failure. */
  readonly isObserver?: boolean
  /** Takes what it needs of the bytes, and adds to the delivery. If this fails, no sink is asked to `load`. */
  prepare?(lease: OpenVersion, delivery: Delivery): Promise<void>
  /** Returns at once if it has that version. If this fails, the other sinks are still asked. */
  load?(delivery: Delivery): Promise<void>
  /** The mirror keeps that folder, which it may read again. */
  lastLoaded?(model: string): Delivery | undefined
  /** After a failure: whether it is known to serve no version at all. */
  isDown?(model: string): boolean
  /** Fails if it has lost what it was serving, as by a restart. */
  check?(model: string): Promise<void>
  /** The model has been deleted. */
  drop(model: string): Promise<void>
}
