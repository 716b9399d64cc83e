// node dist/scripts/simulate/traffic.js [MEMBERS...]: what one version costs a node, in a mesh with no faults.
import '../../src/node/libp2p/node20.js'
import { costOfVersion, stepsAroundLeavers, totalOf } from './crowd.js'
import { signByHash } from './signatures.js'

/** Larger meshes are handed their notices while they form. */
const MOST_REALLY_JOINING = 100

const kB = (bytes: number): string => `${(bytes / 1000).toFixed(1)} kB`

signByHash()
for (const size of process.argv.length > 2 ? process.argv.slice(2).map(Number) : [30, 100]) {
  const byHand = size > MOST_REALLY_JOINING
  const { acks, deltaBytes, sent, neighbours, stepMs, tailMs } = await costOfVersion(size, byHand)
  const kinds = [...new Set(sent.flatMap(Object.keys))]
  const mean = Object.fromEntries(
    kinds.map((kind) => [kind, sent.reduce((sum, each) => sum + (each[kind] ?? 0), 0) / size]),
  )
  const show = (of: Record<string, number>): string => {
    const parts = Object.entries(of).flatMap(([kind, bytes]) => (bytes >= 100 ? `${kind} ${kB(bytes)}` : []))
    return `${kB(totalOf(of) - deltaBytes)} (${parts.join(', ')})`
  }
  const followers = sent.slice(1).sort((a, b) => totalOf(b) - totalOf(a))
  const over = followers.filter((each) => totalOf(each) - deltaBytes > 30_000).length
  console.log(
    `${size} members: ${acks} acks in ${stepMs.toFixed(0)} ms, ${tailMs.toFixed(0)} ms after the last switch.`,
  )
  console.log(`  Beyond its delta of ${kB(deltaBytes)}, the version has a node send ${show(mean)}.`)
  console.log(`  The publisher, with ${neighbours[0]} neighbours: ${show(sent[0])}.`)
  console.log(`  The busiest follower: ${show(followers[0])}. ${over} send over 30 kB.`)
  const { beforeMs, afterMs } = await stepsAroundLeavers(size, byHand)
  console.log(
    `  A waited step of three members takes ${beforeMs.toFixed(0)} ms, and ${afterMs.toFixed(0)} ms once as many have left.`,
  )
}
