// Rebuilds a version's weights from a route, into a working file.

import { eachBlock } from '../../weights/pacing.js'
import type { Coding } from '../../weights/patch/jobs.js'
import type { Layout } from '../../weights/tensors/layout.js'
import type { PieceReader } from '../content/payload.js'
import { type ArrivingRoute, decodeDelta, overRoute, readLayout, wholeSource } from '../content/replay.js'
import type { VersionRecord } from '../records/model-records.js'
import type { FiledWeights } from './filed-weights.js'
import { Filing } from './filing.js'
import type { WorkingFile } from './working-file.js'

async function complete(filing: Filing, fill: () => Promise<void>): Promise<FiledWeights> {
  try {
    await fill()
    await filing.flush()
    return filing.finish()
  } finally {
    filing.discard()
  }
}

/** The parent stays as it is. */
export function fileDelta(
  parent: { version: VersionRecord; source: FiledWeights },
  version: VersionRecord,
  read: PieceReader,
  coding: Coding,
): Promise<FiledWeights> {
  const filing = new Filing(parent.source.placement.file, parent.source)
  return complete(filing, () => decodeDelta(parent, version, read, coding, (...run) => filing.put(...run)))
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
  let source = await complete(filing, () =>
    eachBlock(layout, overall, async (block) => {
      const bytes = await whole.readBlock(block)
      return filing.put(block, [whole.hashes[block.index]], bytes)
    }).then(whole.finish),
  )
  try {
    for await (const delta of route.deltas) {
      overall.next()
      const parent = source
      source = await fileDelta({ version: route.base, source }, delta, read, overall)
      parent.release()
    }
    return source
  } catch (error) {
    source.release()
    throw error
  }
}
