import type { Sink, SinkNeeds } from '../../node/sinks/sink.js'
import type { Settings } from '../setup/settings.js'
import { onVersionSink, reloadSink } from './commands.js'
import { createEngines } from './engines/engines.js'

/** Each model's sinks after the mirror: the engines, and then the commands. */
export function createReaders(settings: Settings, needs: SinkNeeds): (model: string) => Sink[] {
  const { reload, 'on-version': onVersion } = settings
  const enginesOf = createEngines(settings, needs)
  const commands = [reload ? reloadSink(reload, needs) : [], onVersion ? onVersionSink(onVersion, needs) : []].flat()
  return (model) => [...enginesOf(model), ...commands]
}
