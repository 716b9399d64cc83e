// Counts what this process holds. Import it before anything adds a listener.
import { EventEmitter, getEventListeners } from 'node:events'
import { readdirSync } from 'node:fs'
import { setImmediate as nextTurn } from 'node:timers/promises'
import { getHeapCodeStatistics } from 'node:v8'

type Target = EventTarget | EventEmitter

const types = new WeakMap<Target, Set<string | symbol>>()
const targets = new Set<WeakRef<Target>>()

function watch(prototype: object, method: string): void {
  const original = Reflect.get(prototype, method) as (...args: unknown[]) => unknown
  Reflect.set(prototype, method, function (this: Target, type: string | symbol, ...rest: unknown[]): unknown {
    if (!types.has(this)) targets.add(new WeakRef(this))
    types.set(this, (types.get(this) ?? new Set()).add(type))
    return original.call(this, type, ...rest)
  })
}
watch(EventTarget.prototype, 'addEventListener')
for (const method of ['on', 'addListener', 'prependListener']) watch(EventEmitter.prototype, method)

export interface Census {
  /** The heap and the buffers outside it. */
  memoryKiB: number
  /** The part of that which is compiled code. */
  codeKiB: number
  /** Sockets, timers and requests that keep the process alive. */
  handles: number
  files: number
  /** On every event target and emitter that is still reachable. */
  listeners: number
}

/** Collects garbage first, so it needs `node --expose-gc`. */
export async function takeCensus(): Promise<Census> {
  if (!globalThis.gc) throw new Error('Run this with node --expose-gc.')
  for (let pass = 0; pass < 2; pass++) {
    globalThis.gc()
    await nextTurn()
  }
  let listeners = 0
  for (const reference of targets) {
    const target = reference.deref()
    if (!target) targets.delete(reference)
    else for (const type of types.get(target) ?? []) listeners += getEventListeners(target, type).length
  }
  const { heapUsed, external } = process.memoryUsage()
  const code = getHeapCodeStatistics()
  return {
    memoryKiB: Math.round((heapUsed + external) / 1024),
    codeKiB: Math.round((code.code_and_metadata_size + code.bytecode_and_metadata_size) / 1024),
    handles: process.getActiveResourcesInfo().length,
    files: readdirSync('/dev/fd').length,
    listeners,
  }
}
