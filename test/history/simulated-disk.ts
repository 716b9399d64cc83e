import { Files } from '../../src/history/folder/files.js'
import { createHostedNode } from '../../src/node/create-node.js'

export { KILL, noSpace, POWER_LOSS, SimulatedDisk } from '../../scripts/simulate/machine/disk.js'

/** A real node on a simulated disk. The caller stops it. */
export function nodeOn(disk, options = {}) {
  return createHostedNode({ listen: [], ...options }, async () => ({ files: new Files(disk), close: async () => {} }))
}

export const readerOf = (disk) => async () => new Files(disk, true)
