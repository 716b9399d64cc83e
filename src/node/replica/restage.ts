// A delta whose result goes to another place than its base lies in.
import { copyInto } from '../../weights/memory/buffers.js'
import { lacksMemory } from '../../weights/memory/ledger.js'
import { eachBlock, type Pacing } from '../../weights/pacing.js'
import type { Update } from '../../weights/patch/update.js'
import { writeBlock } from '../../weights/patch/weights.js'
import { BLOCK_BYTES, type Block, SPAN_BYTES } from '../../weights/tensors/layout.js'
import { scanOf } from '../../weights/tensors/source.js'
import type { Loaded, Staging } from './holder.js'

const blocksIn = ({ length }: Pick<Block, 'length'>): number => Math.ceil(length / BLOCK_BYTES)

/** Takes the changes to `base`, and gives `whole` every block's new bytes. */
export function restaged(base: Loaded, whole: Staging): Staging {
  const scan = scanOf(base.source)
  const memory = new Uint8Array(Math.min(SPAN_BYTES, base.version.modelBytes))
  const put: Staging['put'] = async (run, hashes, change) => {
    if (change instanceof Uint8Array) return whole.put(run, hashes, change)
    const bytes = memory.subarray(0, run.length)
    copyInto(bytes, await scan.read(run.tensor.name, run.offset, run.length))
    if (change !== 'unchanged') writeBlock(bytes, { ...run, offset: 0 }, change)
    return whole.put(run, hashes, bytes)
  }
  return { ...whole, put }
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
  let blocksPut = 0
  const spill = async (error: unknown): Promise<void> => {
    const whole = staging === first && lacksMemory(error) ? await elsewhere() : undefined
    if (!whole) throw error
    staging = restaged(base, whole)
    const memory = new Uint8Array(Math.min(SPAN_BYTES, layout.bytes))
    const copy = async (span: Block): Promise<void> => {
      const run = { ...span, length: Math.min(span.length, (blocksPut - span.index) * BLOCK_BYTES) }
      if (run.length <= 0) return
      first.copySpan(span, memory.subarray(0, span.length))
      const hashes = [...first.hashes.subarray(run.index, run.index + blocksIn(run))]
      await whole.put(run, hashes, memory.subarray(0, run.length))
    }
    await eachBlock(layout, pacing, copy, layout.spans).finally(first.discard)
  }
  return {
    get hashes() {
      return staging.hashes
    },
    async put(run, hashes, change) {
      try {
        await staging.put(run, hashes, change)
      } catch (error) {
        await spill(error)
        await staging.put(run, hashes, change)
      }
      blocksPut = run.index + blocksIn(run)
    },
    prepare: () => staging.prepare().catch((error: unknown) => spill(error).then(() => staging.prepare())),
    commit: (version, lock) => staging.commit(version, lock),
    discard: () => staging.discard(),
  }
}
