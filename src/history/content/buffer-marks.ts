// Which tensors are buffers, as records say it: in base64, a bit for each tensor of the layout, the lowest first.
import { quote, WeightSyncError } from '../../errors.js'
import type { Layout } from '../../weights/tensors/layout.js'

export interface Marked {
  buffers?: string
}

/** The untied tensors that any of these records marks. All of them are of this layout. */
export function buffersOf({ tensors }: Layout, ...records: Marked[]): Set<string> {
  const maps = records.flatMap(({ buffers }) => (buffers ? [Buffer.from(buffers, 'base64')] : []))
  const marked = tensors.filter((_, at) => maps.some((map) => map[at >> 3] & (1 << (at & 7))))
  return new Set(marked.map(({ name, tiedTo = name }) => tiedTo))
}

/** Names that the layout lacks are passed over, as a publish may ignore some of its tensors. */
export function markBuffers(layout: Layout, names: Iterable<string>): Marked {
  const map = Buffer.alloc(Math.ceil(layout.tensors.length / 8))
  for (const at of [...names].flatMap((name) => (layout.get(name) ? layout.ownerIndex(name) : [])))
    map[at >> 3] |= 1 << (at & 7)
  const end = map.findLastIndex((byte) => byte > 0) + 1
  return end > 0 ? { buffers: map.toString('base64', 0, end) } : {}
}

export function checkBuffers(given: Layout, names: readonly string[] = []): void {
  const unknown = Array.isArray(names) ? names.find((name) => !given.get(name)) : names
  if (unknown === undefined) return
  const message = `\`buffers\` must list the full names of tensors that are given, and has ${quote(String(unknown))}.`
  throw new WeightSyncError('bad_argument', message)
}
