// A delta whose result goes to another place than its base lies in.
import { copyInto } from '../../weights/memory/buffers.js'
import { lacksMemory } from '../../weights/memory/ledger.js'
import { type Pacing, timeSlicer } from '../../weights/pacing.js'
import { applyPatch } from '../../weights/patch/patch.js'
import type { Update } from '../../weights/patch/update.js'
import { type Block, blocksIn, type Layout, SPAN_BYTES } from '../../weights/tensors/layout.js'
import { type Patch, scanOf } from '../../weights/tensors/source.js'
import type { Loaded, Staging } from './holder.js'

type CopySpan = (span: Block, target: Uint8Array) => unknown

/** Takes changes to the weights that `copySpan` gives, and hands `whole` every span's new bytes. */
function filling(layout: Layout, copySpan: CopySpan, whole: Staging, pacing: Pacing): Staging {
  const memory = new Uint8Array(Math.min(SPAN_BYTES, layout.bytes))
  const breathe = timeSlicer(pacing)
  let place = 0
  const fill = async (run?: Block, patch?: Patch): Promise<void> => {
    const end = run ? run.index + blocksIn(run) : Infinity
    for (let span = layout.spans.at(place); span && span.index < end; span = layout.spans.at(++place)) {
      const values = memory.subarray(0, span.length)
      const isPatched = run && patch && span.index >= run.index
      if (!isPatched || patch.indices) await copySpan(span, values)
      if (isPatched) applyPatch(values, span.offset, run, patch)
      await whole.put(span, { values })
      await breathe()
    }
  }
  return {
    commit: whole.commit,
    discard: whole.discard,
    put: fill,
    prepare: (sums) => fill().then(() => whole.prepare(sums)),
  }
}

export function restaged({ source }: Loaded, whole: Staging, pacing: Pacing): Staging {
  const scan = scanOf(source)
  const copySpan: CopySpan = async ({ tensor, offset, length }, target) =>
    copyInto(target, await scan.read(tensor.name, offset, length))
  return filling(source.layout, copySpan, whole, pacing)
}

/**
 * Stages in memory for as long as there is room. Then it moves what it has to what `elsewhere` gives, if anything, and
 * goes on there. So a source that can be read only once is not lost to a step that turns out to be dense.
 */
export function spilling(
  base: Loaded,
  first: Staging & Pick<Update, 'copySpan'>,
  elsewhere: () => Promise<Staging> | undefined,
  pacing: Pacing,
): Staging {
  const { layout } = base.source
  let staging: Staging = first
  /** Until all that was put before the move has been copied. */
  let kept: typeof first | undefined = first
  const copySpan: CopySpan = async (span, target) =>
    kept ? kept.copySpan(span, target) : copyInto(target, await base.source.readBlock(span))
  const attempt = async (work: () => Promise<unknown>): Promise<void> => {
    try {
      await work()
    } catch (error) {
      const whole = staging === first && lacksMemory(error) ? await elsewhere() : undefined
      if (!whole) throw error
      staging = filling(layout, copySpan, whole, pacing)
      await work().finally(first.discard)
      kept = undefined
    }
  }
  return {
    put: (run, patch) => attempt(async () => staging.put(run, patch)),
    prepare: (sums) => attempt(() => staging.prepare(sums)),
    commit: (version, lock) => staging.commit(version, lock),
    discard: () => staging.discard(),
  }
}
