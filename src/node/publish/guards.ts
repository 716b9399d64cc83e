// What a new version is refused for, whoever proposes it.
import { formatBytes, quote, WeightSyncError } from '../../errors.js'
import { MAX_MODEL_BYTES, type VersionRecord } from '../../history/records/model-records.js'
import { idOf } from '../../history/records/record.js'
import { parseSelector, type Selector } from '../../history/store/branch.js'
import { hasNonFinite } from '../../weights/codecs/block-codec.js'
import type { Layout } from '../../weights/tensors/layout.js'
import type { Loaded } from '../replica/holder.js'

export function checkExpected(model: string, head: VersionRecord | undefined, expect: Selector | undefined): void {
  if (expect === undefined) return
  const { seq, id } = parseSelector(expect)
  const headId = head ? idOf(head) : ''
  const allDigitsId = typeof expect === 'string' && expect.length >= 6 && headId.startsWith(expect)
  if (allDigitsId || (id === undefined ? seq === (head?.seq ?? 0) : headId.startsWith(id))) return
  throw new WeightSyncError(
    'head_moved',
    `The head of ${quote(model)} is ${head ? `version ${head.seq} (${headId.slice(0, 12)})` : 'empty'}, not ${id?.slice(0, 12) ?? seq}. Nothing was published.`,
    { details: { head: head ? { seq: head.seq, id: headId } : null } },
  )
}

export function checkSize({ bytes }: Layout): void {
  if (bytes > MAX_MODEL_BYTES)
    throw new WeightSyncError(
      'too_large',
      `The weights have ${formatBytes(bytes)}, and a model can have 4 TiB. Split them into several models.`,
    )
}

/** Refuses the first NaN or infinity of a tensor that had none. A tensor that is new may have them: masks do. */
export function finiteGuard(before: Loaded | undefined): (name: string) => Promise<void> {
  const excused = new Set<string>()
  return async (name) => {
    const spec = before?.source.layout.get(name)
    if (!before || !spec || excused.has(name)) return
    excused.add(name)
    for (const block of before.source.layout.blocks.of(name))
      if (hasNonFinite(spec.dtype, await before.source.readBlock(block))) return
    throw new WeightSyncError(
      'non_finite',
      `Tensor ${quote(name)} holds NaN or infinity, and did not before. If that is meant, pass --allow-non-finite (allowNonFinite).`,
    )
  }
}
