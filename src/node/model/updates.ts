import { hasCode } from '../../errors.js'
import type { Pacing } from '../../weights/pacing.js'
import { Layout } from '../../weights/tensors/layout.js'
import { scanOf } from '../../weights/tensors/source.js'
import { readTensors } from '../../weights/tensors/tensors.js'
import type { Update, Version } from '../api.js'
import type { HostedModel } from '../daemon-api.js'

export interface Feed {
  model: Pick<HostedModel, 'name' | 'attach' | 'changesBetween' | 'readSource'>
  clock: Pacing['clock']
  /** Resolves once a version other than this one is live. */
  next(held: Version | undefined, signal: AbortSignal | undefined): Promise<unknown>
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
      const since = held?.id
      const update: Update = await model.readSource(
        async ({ version, source }) => {
          const changes = since === undefined ? undefined : model.changesBetween(since, version.id)
          const layout = new Layout(
            source.layout.tensors.filter(({ name, tiedTo }) => changes?.has(tiedTo ?? name) ?? true),
          )
          return { version, changed: await readTensors({ layout, read: scanOf(source).read }, { clock, signal }) }
        },
        { signal },
      )
      held = update.version
      yield update
    }
  } catch (error) {
    if (!hasCode(error, 'stopped')) throw error
  } finally {
    client.close()
  }
}
