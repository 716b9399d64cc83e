// node dist/bench/convert-checkpoint.js IN OUT [MAX_SHARD_BYTES]: converts, and prints its time and peak memory as JSON.
import { readFileSync } from 'node:fs'
import { openCheckpoint } from '../src/checkpoints/open.js'
import { writeCheckpoint } from '../src/checkpoints/write.js'

/** On Linux, `maxRSS` starts from that of the parent process, which may hold a whole model. */
function peakKiB(): number {
  if (process.platform !== 'linux') return process.resourceUsage().maxRSS
  return Number(/VmHWM:\s*(\d+)/.exec(readFileSync('/proc/self/status', 'utf8'))?.[1])
}

const [input, output, shardBytes] = process.argv.slice(2)
const started = performance.now()
const checkpoint = await openCheckpoint(input)
const { step, metadata, files, layout } = checkpoint
await writeCheckpoint(output, checkpoint, { step, metadata, files, maxShardBytes: Number(shardBytes) || undefined })
await checkpoint.close()
console.log(
  JSON.stringify({
    seconds: Math.round((performance.now() - started) / 100) / 10,
    peakMB: Math.round((peakKiB() * 1024) / 1e6),
    tied: layout.tensors.length - layout.owners.length,
    files: files.size,
  }),
)
