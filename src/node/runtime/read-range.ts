import { readSync } from 'node:fs'
import { WeightSyncError } from '../../errors.js'

/** Fills `target`. It blocks, so it is for files in memory, and for threads other than the node's. */
export function readRange({ fd, position }: { fd: number; position: number }, target: Uint8Array): void {
  for (let done = 0; done < target.length; ) {
    const count = readSync(fd, target, done, target.length - done, position + done)
    if (count === 0) throw new WeightSyncError('truncated', 'A file of weights is shorter than it was said to be.')
    done += count
  }
}
