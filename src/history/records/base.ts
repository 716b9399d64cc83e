// The version that a whole version was started from.
import { quote, WeightSyncError } from '../../errors.js'
import type { VersionRecord } from './model-records.js'

export const BASE_SAMPLES = 16

export type Base = NonNullable<VersionRecord['base']>

/** The size of the pieces that its list names. */
export const listedBytes = ({ bytes, list }: Base): number => bytes - list.size

/** `MODEL` or `MODEL@VERSION`. Names may hold an @ themselves, so the longest one that `isHeld` wins. */
export function parseBase(text: string, isHeld: (model: string) => boolean): { model: string; version?: string } {
  for (let at = text.length; at > 0; at = text.lastIndexOf('@', at - 1)) {
    const [model, version] = [text.slice(0, at), text.slice(at + 1)]
    if (isHeld(model)) return at === text.length || version.toLowerCase() === 'head' ? { model } : { model, version }
  }
  throw new WeightSyncError(
    'not_found',
    `The base ${quote(text)} names no model that this node holds. Give MODEL or MODEL@VERSION of one that \`status\` lists, or wait for it to arrive.`,
  )
}
