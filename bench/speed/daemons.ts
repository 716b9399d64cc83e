// Daemons with no client: a new one's first copy, and the memory of one that lags on purpose.
import { createReadStream, statSync, writeFileSync } from 'node:fs'
import { encodeWeights } from '../../src/daemon/control/weights-body.js'
import type { Version } from '../../src/index.js'
import { MODEL, until } from '../mesh/common.js'
import { now } from './agent.js'
import { generated } from './generated.js'
import type { Sample } from './results.js'
import { residentBytes, type Stage, type Timed } from './stage.js'

/** Times new daemons, each from the start of its process until the model is stored and live. */
export async function timeJoiners(stage: Stage, build: string, file: string, count: number): Promise<Sample[]> {
  const { place, link } = stage
  const owner = await stage.daemon(0, build)
  await owner.call('POST', 'versions', { body: { length: statSync(file).size, chunks: createReadStream(file) } })
  const ticket = await owner.invite()
  const samples: Sample[] = []
  place.shape(link)
  while (samples.length < count) {
    await stage.settle()
    const [before, began] = [place.sent(), now()]
    const joiner = await stage.daemon(1, build, '--join', ticket)
    const { modelBytes } = await joiner.call<Version>('GET', 'wait', { query: { version: 1 } })
    const wireBytes = before && (place.sent() ?? 0) - before
    samples.push({ ms: now() - began, modelBytes, wireBytes, peakBytes: residentBytes(joiner, 'VmHWM') })
    await stage.stop(joiner)
  }
  return samples
}

/**
 * While sparse steps of 1 GiB go on, one follower is held at the first version, and one is on a channel that stays a
 * step or two behind. `peakBytes` is the greatest resident size in a step, above that of the daemon with no model.
 */
export async function measureLaggards(stage: Stage, build: string, count: number): Promise<Timed> {
  const modelBytes = 2 ** 30
  const owner = await stage.daemon(0, build)
  const joining = ['--join', await owner.invite()]
  const followers = {
    channel: await stage.daemon(1, build, ...joining, '--channel', 'stable'),
    hold: await stage.daemon(1, build, ...joining),
  }
  await stage.settle()
  const idle = new Map(Object.values(followers).map((daemon) => [daemon, residentBytes(daemon, 'VmRSS')]))
  const timed: Timed = { channel: [], hold: [] }
  for (let step = 0, promoted = 1; step <= count; step++) {
    // This resets the peak.
    for (const { pid } of idle.keys()) writeFileSync(`/proc/${pid}/clear_refs`, '5')
    const began = now()
    const { layout, read } = generated(modelBytes, step)
    const { seq } = await owner.call<Version>('POST', 'versions', { body: encodeWeights(layout.tensors, read, {}) })
    if (step % 2 === 0) promoted = Math.max(1, seq - 1)
    await owner.call('PUT', 'channels/stable', { json: { at: promoted } })
    for (const [daemon, served] of [
      [followers.channel, promoted],
      [followers.hold, 1],
    ] as const) {
      await until(`a follower has version ${seq}, and serves ${served} from memory`, 300, async () => {
        const model = (await daemon.status()).models[MODEL]
        const log = model?.seq === served && (await daemon.call<{ versions: Version[] }>('GET', 'log'))
        return log && log.versions[0].seq === seq && model.held === 'memory'
      })
    }
    const ms = now() - began
    if (step === 0) await followers.hold.call('PUT', 'hold')
    await stage.settle()
    for (const [name, daemon] of step > 0 ? Object.entries(followers) : [])
      timed[name].push({ ms, modelBytes, peakBytes: residentBytes(daemon, 'VmHWM') - (idle.get(daemon) as number) })
  }
  return timed
}
