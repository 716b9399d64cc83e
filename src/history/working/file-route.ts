// Rebuilds a version's weights from a route, into a working file.
import { eachBlock } from '../../weights/pacing.js'
import type { Coding } from '../../weights/patch/jobs.js'
import type { Block, Layout } from '../../weights/tensors/layout.js'
import { spanReader } from '../../weights/tensors/source.js'
import type { PieceReader } from '../content/payload.js'
import { type ArrivingRoute, followPath, overRoute, readLayout, wholeSource } from '../content/replay.js'
import type { VersionRecord } from '../records/model-records.js'
import { onward, type Path } from '../records/route.js'
import type { FiledWeights } from './filed-weights.js'
import { Filing } from './filing.js'
import type { WorkingFile } from './working-file.js'

/** `fill` gives the sums. */
async function complete(filing: Filing, fill: () => Promise<BigUint64Array>): Promise<FiledWeights> {
  try {
    await filing.flush(await fill())
    return filing.finish()
  } finally {
    filing.discard()
  }
}

/** The weights that it leaves stay as they are. */
export function filePath(
  from: { version: VersionRecord; source: FiledWeights },
  path: Path,
  read: PieceReader,
  coding: Coding,
): Promise<FiledWeights> {
  const filing = new Filing(from.source.placement.file, from.source)
  return complete(filing, () => followPath(from, path, read, coding, (...run) => filing.put(...run)))
}

/** One pass for each step. */
export async function fileRoute(
  route: ArrivingRoute,
  read: PieceReader,
  coding: Coding,
  open: (layout: Layout) => Promise<WorkingFile>,
): Promise<FiledWeights> {
  const overall = overRoute(route, coding)
  const layout = await readLayout(route.base, read)
  const whole = wholeSource(route, layout, read)
  const filing = new Filing(await open(layout), layout)
  const readSpan = spanReader(whole)
  const copy = async (span: Block): Promise<void> => filing.put(span, { values: await readSpan(span) })
  let source = await complete(filing, async () => {
    await eachBlock(layout, overall, copy, layout.spans).then(whole.finish)
    return whole.blockSums
  })
  try {
    for await (const delta of route.deltas) {
      overall.next()
      const parent = source
      source = await filePath({ version: route.base, source }, onward([delta]), read, overall)
      parent.release()
    }
    return source
  } catch (error) {
    source.release()
    throw error
  }
}
