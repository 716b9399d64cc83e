import type { Published } from '../../node/api.js'
import { call, modelPath } from '../client.js'
import type { Context } from '../context.js'
import { type HeadOptions, reportPublished } from '../published.js'
import { watch } from '../watch/watch.js'
import { namedForModel, type ReadingOptions, uploadOf, withCheckpoint } from '../weights-input.js'

interface PublishOptions extends HeadOptions, ReadingOptions {
  step?: bigint
  metadata?: Record<string, string>
  watch?: boolean
  settle?: number
  partial?: boolean
  ignore?: string[]
  newLayout?: boolean
  allowNonFinite?: boolean
}

/** `namedStep` is the step in the checkpoint's name, for one that does not say. */
function publishOnce(
  context: Context,
  model: string,
  path: string,
  options: PublishOptions,
  namedStep?: bigint,
): Promise<void> {
  const { wait, waitFor, timeout, expect, partial, ignore, newLayout, allowNonFinite } = options
  return withCheckpoint(context, path, options, async (checkpoint) => {
    context.out.note(...checkpoint.notes)
    const source = newLayout ? checkpoint : await namedForModel(context, model, checkpoint)
    const upload = uploadOf(context, source, {
      step: options.step ?? checkpoint.step ?? namedStep,
      metadata: { ...checkpoint.metadata, ...options.metadata },
      files: checkpoint.files.size > 0 ? checkpoint.files : undefined,
    })
    const query = { wait, waitFor, timeout, expect, partial, ignore, newLayout, allowNonFinite }
    const published = await call<Published>(context, `POST ${modelPath(model, 'versions')}`, { query, ...upload })
    reportPublished(context, published, options, { path })
  })
}

export function publish(context: Context, model: string, path: string, options: PublishOptions): Promise<void> {
  if (!options.watch) return publishOnce(context, model, path, options)
  return watch(context, path, options.settle, (found) => publishOnce(context, model, found.path, options, found.step))
}
