// What the processes that embed a node share. Their first argument is the checkout whose public API they use.
import { join } from 'node:path'
import { pathToFileURL } from 'node:url'
import { crc32 } from 'node:zlib'
import type * as api from '../../src/index.js'
import { now } from './agent.js'

export const { createNode, loadWeights, saveWeights }: typeof api = await import(
  pathToFileURL(join(process.argv[2], 'dist/src/index.js')).href
)

export function digest(tensors: api.Tensors): number {
  let crc = 0
  for (const { data } of tensors.values())
    crc = crc32(new Uint8Array(data.buffer, data.byteOffset, data.byteLength), crc)
  return crc
}

/** Its result gives the longest gap between the ticks of a 2 ms timer since its last call, less the time under the lock. */
export function watchStalls(node: api.WeightSyncNode): () => number {
  let [longest, lastTick] = [0, now()]
  const tick = (): void => {
    longest = Math.max(longest, now() - lastTick)
    lastTick = now()
  }
  setInterval(tick, 2)
  node.addEventListener('version', ({ detail: { lockMs } }) => {
    lastTick += lockMs
  })
  return () => {
    tick()
    const found = longest
    longest = 0
    return found
  }
}
