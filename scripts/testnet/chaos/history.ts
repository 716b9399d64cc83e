// What a chaos run records, in the order in which the harness saw it.
import type { VersionRef } from '../../../src/node/api.js'
import type { Fault } from './schedule.js'

/** Each attempt to change the model has a step of its own, by which its version is known. */
export interface Seen extends VersionRef {
  step: number | undefined
  author: string
}

export type Event =
  /** `node` was called, and `signer` is the peer that should sign. */
  | {
      type: 'attempt'
      node: number
      step: number
      how: 'publish' | 'push' | 'damaged'
      signer: string
      fingerprint: string
    }
  /** `code` is `applied`, an error's, or `hung`. `refused` means that the signer itself said no. */
  | {
      type: 'outcome'
      node: number
      step: number
      code: string
      refused: boolean
      version?: VersionRef
      message?: string
    }
  | { type: 'applied'; node: number; version: Seen }
  | { type: 'reading'; node: number }
  | { type: 'read'; node: number; version: Seen; fingerprint: string }
  | { type: 'unread'; node: number; code: string; message: string }
  | { type: 'problem'; node: number; code: string; message: string }
  | { type: 'fault'; fault: Fault }
  | { type: 'damaged'; node: number; pieces: string[] }
  /** From `killing` to `started`, calls to the node may fail. */
  | { type: 'killing'; node: number }
  | { type: 'started'; node: number }
  /** What `verify` found in the folder of a killed node. */
  | { type: 'stored'; node: number; version: VersionRef | null; problems: string[] }
  | { type: 'usage'; node: number; what: 'memory' | 'disk'; used: number; budget: number }
  | { type: 'healed' }
  /** The live version of each node, once they agree or the time is up. */
  | { type: 'settled'; heads: (VersionRef | null)[] }

export type Entry = Event & { ms: number }

export class History {
  readonly entries: Entry[] = []
  readonly #began = performance.now()

  add(event: Event): void {
    this.entries.push({ ms: Math.round(performance.now() - this.#began), ...event })
  }
}

export function only<Type extends Event['type']>(entries: Entry[], type: Type): Extract<Entry, { type: Type }>[] {
  return entries.filter((entry): entry is Extract<Entry, { type: Type }> => entry.type === type)
}

export const seen = ({ seq, id, step, author }: VersionRef & { step?: number | bigint; author: string }): Seen => ({
  seq,
  id,
  author,
  step: step === undefined ? undefined : Number(step),
})
