// Lets worker threads read a model's shared tensors. The lock stays in the node's thread, and is taken by message.
import { MessageChannel, type MessagePort } from 'node:worker_threads'
import { raceSignal } from 'race-signal'
import { type ErrorCode, toWeightSyncError, WeightSyncError } from '../../errors.js'
import type { Model, View, WaitOptions } from '../api.js'

type Ask = { read: number } | { release: number }
/** `view` is left out when it is the same as last time. */
type Grant = { read: number; view?: View; error?: { code: ErrorCode; message: string } }

export interface SharedModel {
  /** As `Model.read`, under the same lock, on the same memory. */
  read: Model['read']
  close(): void
}

/** `identity` changes whenever the live arrays or their version do. */
export function shareModel(model: Pick<Model, 'read'>, identity: () => unknown, signal: AbortSignal): MessagePort {
  const { port1: port, port2: theirs } = new MessageChannel()
  const reads = new Map<number, () => void>()
  const close = (): void => port.close()
  let sent: WeakRef<object> | undefined
  const grant = (answer: Grant): void => port.postMessage(answer)
  port.on('message', (ask: Ask) => {
    if ('release' in ask) return reads.get(ask.release)?.()
    const released = new Promise<void>((resolve) => reads.set(ask.read, resolve))
    const lend = (view: View): Promise<void> => {
      const current = identity() as object
      grant({ read: ask.read, view: sent?.deref() === current ? undefined : view })
      sent = new WeakRef(current)
      return released
    }
    const refuse = (cause: unknown): void => {
      const { code, message } = toWeightSyncError(cause)
      grant({ read: ask.read, error: { code, message } })
    }
    void model
      .read(lend)
      .catch(refuse)
      .finally(() => reads.delete(ask.read))
  })
  // A worker that ends within a read must not keep the lock.
  port.on('close', () => {
    signal.removeEventListener('abort', close)
    for (const release of reads.values()) release()
  })
  signal.addEventListener('abort', close)
  return theirs
}

/** In a worker thread, with the port from `model.share()`. It keeps the thread alive only during a read. */
export function openSharedModel(port: MessagePort): SharedModel {
  const waiting = new Map<number, { resolve(view: View): void; reject(error: Error): void }>()
  const closed = new WeightSyncError('stopped', 'The node that shared this model has stopped, or the port was closed.')
  let isClosed = false
  let current: View
  let reads = 0
  let open = 0
  port.on('message', ({ read, view, error }: Grant) => {
    current = view ?? current
    if (error) waiting.get(read)?.reject(new WeightSyncError(error.code, error.message))
    else waiting.get(read)?.resolve(current)
  })
  port.on('close', () => {
    isClosed = true
    for (const { reject } of waiting.values()) reject(closed)
  })
  port.unref()
  return {
    async read<T>(callback: (view: View) => T | Promise<T>, { signal }: WaitOptions = {}): Promise<T> {
      if (isClosed) throw closed
      const read = reads++
      const granted = new Promise<View>((resolve, reject) => waiting.set(read, { resolve, reject }))
      if (open++ === 0) port.ref()
      port.postMessage({ read } satisfies Ask)
      try {
        return await callback(await raceSignal(granted, signal))
      } finally {
        waiting.delete(read)
        port.postMessage({ release: read } satisfies Ask)
        if (--open === 0) port.unref()
      }
    },
    close: () => port.close(),
  }
}
