// Numbers that a node carries from one round to the next, as pieces: one entry for each block that has any.
import { WeightSyncError } from '../../errors.js'
import type { Entry } from '../../framing/entries.js'
import { decodeWide, encodeWide } from '../../weights/codecs/wide.js'
import type { Entries } from './payload.js'

/** An entry's codec is the set of its planes. */
const PLANES = { remainder: 1, velocity: 2 } as const

export type Planes = Partial<Record<keyof typeof PLANES, Float32Array>>

const NAMES = ['remainder', 'velocity'] as const

/** Those that are `wanted`, which are zeros if the block has none. Call it for every block, in order. */
export async function takePlanes(
  entries: Entries | undefined,
  block: number,
  count: number,
  wanted: Partial<Record<keyof Planes, boolean>>,
): Promise<Planes> {
  const entry = await entries?.take(block)
  const stored = NAMES.filter((name) => (entry?.codec ?? 0) & PLANES[name])
  if (entry && (entry.codec === 0 || entry.codec > 3))
    throw new WeightSyncError('malformed', `What is carried for block ${block} is of an unknown kind.`)
  const values = entry && decodeWide(new Float32Array(count * stored.length), entry.bytes)
  const planes: Planes = {}
  for (const name of NAMES.filter((each) => wanted[each])) {
    const at = stored.indexOf(name)
    planes[name] = values && at >= 0 ? values.subarray(at * count, (at + 1) * count) : new Float32Array(count)
  }
  return planes
}

/** A bare loop, since it runs over every element of a merge. */
export function hasAny(plane: Float32Array): boolean {
  for (let i = 0; i < plane.length; i++) if (plane[i] !== 0) return true
  return false
}

/** The planes that are not all zeros, end to end. */
export function joinPlanes(planes: Planes): { codec: number; values: Float32Array } | undefined {
  const kept = NAMES.flatMap((name) => (planes[name] && hasAny(planes[name]) ? { name, plane: planes[name] } : []))
  if (kept.length === 0) return undefined
  if (kept.length === 1) return { codec: PLANES[kept[0].name], values: kept[0].plane }
  const values = new Float32Array(kept.length * kept[0].plane.length)
  for (const [at, { plane }] of kept.entries()) values.set(plane, at * plane.length)
  return { codec: kept.reduce((set, { name }) => set | PLANES[name], 0), values }
}

export function entryOfPlanes(block: number, { codec, values }: { codec: number; values: Float32Array }): Entry {
  return { block, codec, bytes: encodeWide(new Float32Array(values.length), values) as Uint8Array }
}
