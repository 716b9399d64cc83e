import type { View } from '../../src/node/api.js'
import type { OpenVersion } from '../../src/node/daemon-api.js'
import { scanOf } from '../../src/weights/tensors/source.js'
import { readTensors } from '../../src/weights/tensors/tensors.js'

/** The real clock would make a run depend on the machine's speed. */
const NO_CLOCK = { now: () => 0, nextTurn: async () => {} }

/** A copy of a version's weights, wherever they are held. */
export async function viewOf({ version, source }: Pick<OpenVersion, 'version' | 'source'>): Promise<View> {
  return { version, tensors: await readTensors(scanOf(source), { clock: NO_CLOCK }) }
}
