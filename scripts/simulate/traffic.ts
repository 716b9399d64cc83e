// node dist/scripts/simulate/traffic.js [MEMBERS...]: what one version costs a node, in a mesh with no faults.
import '../../src/node/libp2p/node20.js'
import { costOfVersion, stepsAroundLeavers } from './crowd.js'
import { signByHash } from './signatures.js'

/** Larger meshes are handed their notices while they form. */
const MOST_REALLY_JOINING = 100

const kB = (bytes: number): string => `${(bytes / 1000).toFixed(1)} kB`

signByHash()
for (const size of process.argv.length > 2 ? process.argv.slice(2).map(Number) : [30, 100]) {
  const byHand = size > MOST_REALLY_JOINING
  const { acks, deltaBytes, added, byKind, stepMs, tailMs } = await costOfVersion(size, byHand)
  const mean = added.reduce((sum, bytes) => sum + bytes) / size
  const kinds = Object.entries(byKind).map(([kind, bytes]) => `${kind} ${kB(bytes)}`)
  const over = added.filter((bytes) => bytes > 30_000).length
  console.log(
    `${size} members: ${acks} acks in ${stepMs.toFixed(0)} ms, ${tailMs.toFixed(0)} ms after the last switch.`,
  )
  console.log(
    `  Beyond its delta of ${kB(deltaBytes)}, a version adds ${kB(mean)} to what a node sends (${kinds.join(', ')}).`,
  )
  console.log(`  Median ${kB(added[size >> 1])}, most ${added.slice(-3).map(kB).join(', ')}; ${over} send over 30 kB.`)
  const { beforeMs, afterMs } = await stepsAroundLeavers(size, byHand)
  console.log(
    `  A waited step of three members takes ${beforeMs.toFixed(0)} ms, and ${afterMs.toFixed(0)} ms once as many have left.`,
  )
}
