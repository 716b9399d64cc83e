import { quote, WeightSyncError } from '../../errors.js'
import type { Delivery, Sink, SinkNeeds } from '../../node/sinks/sink.js'
import { nameVersion } from '../../node/sinks/sink.js'
import { runHook } from './hook.js'

/** `--reload`: the version counts as served once the command has exited with 0. */
export function reloadSink(command: string, needs: SinkNeeds): Sink {
  const good = new Map<string, Delivery>()
  /** Nobody knows what a command that failed has left, so it runs again even for the version before. */
  const failed = new Set<string>()
  return {
    name: '--reload',
    lastLoaded: (model) => good.get(model),
    async load(delivery) {
      const { model, id } = delivery.version
      if (!failed.has(model) && good.get(model)?.version.id === id) return
      failed.add(model)
      const failure = await runHook('reload', command, delivery, needs)
      if (failure) throw new WeightSyncError('not_serving', `It ${failure}`)
      failed.delete(model)
      good.set(model, delivery)
    },
    async drop(model) {
      good.delete(model)
      failed.delete(model)
    },
  }
}

/** `--on-version`: it runs once for a version, and a failure is only reported. */
export function onVersionSink(command: string, needs: SinkNeeds): Sink {
  const told = new Map<string, string>()
  return {
    name: '--on-version',
    isObserver: true,
    async load(delivery) {
      const { model, id } = delivery.version
      if (told.get(model) === id) return
      told.set(model, id)
      const failure = await runHook('on-version', command, delivery, needs)
      const message = `--on-version for ${quote(model)} ${nameVersion(delivery.version)} ${failure}`
      if (failure) needs.node.report(new WeightSyncError('not_serving', message), { model })
    },
    drop: async (model) => void told.delete(model),
  }
}
