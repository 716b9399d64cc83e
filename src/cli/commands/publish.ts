import { withManifest } from '../../checkpoints/tree/manifest.js'
import type { Published } from '../../node/api.js'
import { call, modelPath } from '../client.js'
import type { Context } from '../context.js'
import { previewBase, reportDryRun } from '../dry-run.js'
import { withCheckpointFor, withSmallMetadata } from '../next-version.js'
import { type HeadOptions, reportPublished } from '../published.js'
import { watch } from '../watch/watch.js'
import { type ReadingOptions, uploadOf } from '../weights-input.js'

interface PublishOptions extends HeadOptions, ReadingOptions {
  step?: bigint
  metadata?: Record<string, string>
  base?: string
  resumes?: string
  dryRun?: boolean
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
  const { wait, waitFor, timeout, expect, partial, ignore, newLayout, allowNonFinite, dtype, keepDtype } = options
  return withCheckpointFor(context, model, path, options, async (opened) => {
    const { base, resumes, maxLag } = options
    if (options.dryRun)
      return reportDryRun(context, opened, base ? await previewBase(context, model, base, opened.layout) : undefined)
    const checkpoint = withSmallMetadata(opened, options.metadata)
    context.out.note(...checkpoint.notes)
    const files = withManifest(checkpoint.files, {
      ...checkpoint.manifest,
      whole: checkpoint.manifest.whole && !partial,
    })
    const upload = uploadOf(context, checkpoint, {
      step: options.step ?? checkpoint.step ?? namedStep,
      metadata: { ...checkpoint.metadata, ...options.metadata },
      files: files.size > 0 ? files : undefined,
    })
    const keepFiles = checkpoint.files.size === 0 && files.size > 0 ? true : undefined
    const query = {
      wait,
      waitFor,
      timeout,
      expect,
      base,
      resumes,
      maxLag,
      partial,
      ignore,
      newLayout,
      allowNonFinite,
      dtype,
      keepDtype,
      keepFiles,
    }
    const published = await call<Published>(context, `POST ${modelPath(model, 'versions')}`, { query, ...upload })
    reportPublished(context, published, options, { path })
  })
}

export function publish(context: Context, model: string, path: string, options: PublishOptions): Promise<void> {
  if (!options.watch) return publishOnce(context, model, path, options)
  return watch(context, path, options, (found) => {
    const { include, exclude } = found.patterns
    return publishOnce(context, model, found.path, { ...options, include, exclude }, found.step)
  })
}
