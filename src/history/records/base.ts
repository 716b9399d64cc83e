// What a whole version says of the version that it was started from, in `ext.base`.
import { z } from 'zod'
import { quote, WeightSyncError } from '../../errors.js'
import { matchSchema } from '../../match-schema.js'
import { checksumField, pieceField, type VersionRecord } from './model-records.js'
import { countField, nameField, versionRefField } from './record.js'

export const BASE_SAMPLES = 16

const baseSchema = z.object({
  model: nameField,
  version: versionRefField,
  checksum: checksumField,
  /** Of some of the base's blocks, by which a seed is recognised as the base. */
  samples: z.array(checksumField).length(BASE_SAMPLES),
  /** The piece that lists the pieces of the difference. */
  list: pieceField,
  /** The size of the difference, with its list. */
  bytes: countField,
})

export type Base = z.infer<typeof baseSchema>

/** One that cannot be understood counts as none, since the version is whole without it. */
export function baseNamedBy({ delta, ext }: VersionRecord): Base | undefined {
  return delta || !ext.base ? undefined : matchSchema(baseSchema, ext.base).data
}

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
