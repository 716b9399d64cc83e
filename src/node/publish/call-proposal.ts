// What `publish` and `rollback` propose.
import { manifestIn } from '../../checkpoints/tree/manifest.js'
import { WeightSyncError } from '../../errors.js'
import { refOf } from '../../history/records/model-records.js'
import { castSource, parseCastDType } from '../../weights/tensors/cast.js'
import { type Fit, fitByName, sameTensors } from '../../weights/tensors/fit.js'
import { grownLayout } from '../../weights/tensors/grow.js'
import { blocksOf, type TensorSource } from '../../weights/tensors/source.js'
import type { Published, PublishOptions } from '../api.js'
import type { Loaded } from '../replica/holder.js'
import { encodeStep } from '../replica/public-version.js'
import { checkMetadata, type Proposal } from './proposal.js'

const LAYOUT_REMEDY =
  'Pass --new-layout (newLayout) to change the layout, --partial to update some tensors, or --dtype to cast.'

export function castTo(source: TensorSource, options: Pick<PublishOptions, 'dtype' | 'keepDtype'>): TensorSource {
  if (source.layout.tensors.length === 0)
    throw new WeightSyncError('bad_tensor', 'There are no tensors. Give at least one.')
  const dtype = parseCastDType(options.dtype)
  return dtype ? castSource(source, dtype, options.keepDtype) : source
}

export type FittedProposal = Proposal & Pick<Published, 'missing' | 'unexpected'>

/** Checks the options at once, and gives what fits the weights to the head when their turn has come. */
export function proposeWeights(
  given: TensorSource,
  options: PublishOptions,
): (head: Loaded | undefined) => FittedProposal {
  const { metadata = {}, allowNonFinite, partial, ignore, newLayout } = options
  const step = encodeStep(options.step)
  const cast = castTo(given, options)
  const dtype = parseCastDType(options.dtype)
  const whole = manifestIn(options.files)?.whole
  checkMetadata(metadata)
  if (options.base !== undefined && (typeof options.base !== 'string' || options.base === ''))
    throw new WeightSyncError('bad_argument', 'The base of a publish is text: MODEL, or MODEL@VERSION.')
  if (partial && newLayout)
    throw new WeightSyncError('bad_argument', 'A publish cannot be partial and have a new layout. Choose one.')
  const remedy = partial ? 'A partial publish needs the same shapes and dtypes.' : LAYOUT_REMEDY
  const fitTo = (head: TensorSource): Fit => {
    const layout = grownLayout(head.layout, cast.layout, { whole, partial, dtype })
    return fitByName({ layout, read: (...range) => head.read(...range) }, cast, { partial, whole, ignore, remedy })
  }
  return (head) => {
    const isNew = !head || (newLayout && !sameTensors(head.source.layout, cast.layout))
    const { source, ...names } = isNew ? { source: cast, missing: [], unexpected: [] } : fitTo(head.source)
    return {
      source: blocksOf(source),
      ...names,
      facts: () => ({ step, metadata: { ...metadata } }),
      allowNonFinite,
    }
  }
}

export function proposeRollback({ version, source }: Loaded, head: Loaded | undefined): Proposal {
  const { step, metadata, files, layout, checksum } = version
  return {
    source: { ...source, layout: head?.version.layout.hash === layout.hash ? head.source.layout : source.layout },
    facts: () => ({ kind: 'rollback', step, metadata, restores: refOf(version) }),
    allowNonFinite: true,
    files,
    checksum,
  }
}
