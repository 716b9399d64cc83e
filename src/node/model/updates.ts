import { hasCode } from '../../errors.js'
import type { Pacing } from '../../weights/pacing.js'
import { Layout } from '../../weights/tensors/layout.js'
import { scanOf } from '../../weights/tensors/source.js'
import { readTensors } from '../../weights/tensors/tensors.js'
import type { Update, Version } from '../api.js'
import type { HostedModel, OpenVersion } from '../daemon-api.js'

export interface Feed {
  model: Pick<HostedModel, 'name' | 'attach' | 'open'>
  clock: Pacing['clock']
  /** Resolves once a version other than this one is live. */
  next(held: Version | undefined, signal: AbortSignal | undefined): Promise<unknown>
}

async function updateOf(opened: OpenVersion, held: Version | undefined, pacing: Pacing): Promise<Update> {
  const { version, source } = opened
  const changes = held && (await opened.changesSince(held.id))
  const names = new Set<string>()
  await changes?.(({ tensor }) => names.add(tensor.name))
  const layout = new Layout(source.layout.tensors.filter(({ name, tiedTo }) => !changes || names.has(tiedTo ?? name)))
  return { version, changed: await readTensors({ layout, read: scanOf(source).read }, pacing) }
}

/** A version counts as held once the next is asked for. */
export async function* updatesOf(
  { model, clock, next }: Feed,
  signal: AbortSignal | undefined,
): AsyncGenerator<Update, void> {
  const client = model.attach()
  try {
    for (let held: Version | undefined; ; client.holds(held)) {
      await next(held, signal)
      const opened = await model.open(undefined, { signal })
      const update = await updateOf(opened, held, { clock, signal }).finally(opened.release)
      held = update.version
      yield update
    }
  } catch (error) {
    if (!hasCode(error, 'stopped')) throw error
  } finally {
    client.close()
  }
}
