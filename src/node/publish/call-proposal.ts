// What `publish` and `rollback` propose.
import { quote, WeightSyncError } from '../../errors.js'
import { refOf } from '../../history/records/model-records.js'
import { type CastDType, castSource } from '../../weights/cast.js'
import { fitByName, sameTensors } from '../../weights/fit.js'
import { blocksOf, type TensorSource } from '../../weights/source.js'
import type { Published, PublishOptions } from '../api.js'
import type { Loaded } from '../replica/holder.js'
import { encodeStep } from '../replica/public-version.js'
import { checkMetadata, type Proposal } from './proposal.js'

const LAYOUT_REMEDY =
  'Pass --new-layout (newLayout) to change the layout, --partial to update some tensors, or --dtype to cast.'

export function castTo(source: TensorSource, dtype: PublishOptions['dtype']): TensorSource {
  if (source.layout.tensors.length === 0)
    throw new WeightSyncError('bad_tensor', 'There are no tensors. Give at least one.')
  if (dtype === undefined) return source
  const upper = String(dtype).toUpperCase()
  if (['BF16', 'F16', 'F32'].includes(upper)) return castSource(source, upper as CastDType)
  throw new WeightSyncError('bad_argument', `Floats cannot be cast to ${quote(String(dtype))}. Use bf16, f16 or f32.`)
}

export type FittedProposal = Proposal & Pick<Published, 'missing' | 'unexpected'>

/** Checks the options at once, and gives what fits the weights to the head when their turn has come. */
export function proposeWeights(
  given: TensorSource,
  options: PublishOptions,
): (head: Loaded | undefined) => FittedProposal {
  const { metadata = {}, files, allowNonFinite, partial, ignore, newLayout } = options
  const step = encodeStep(options.step)
  const cast = castTo(given, options.dtype)
  checkMetadata(metadata)
  if (partial && newLayout)
    throw new WeightSyncError('bad_argument', 'A publish cannot be partial and have a new layout. Choose one.')
  const remedy = partial ? 'A partial publish needs the same shapes and dtypes.' : LAYOUT_REMEDY
  return (head) => {
    const isNew = !head || (newLayout && !sameTensors(head.source.layout, cast.layout))
    const { source, ...names } = isNew
      ? { source: cast, missing: [], unexpected: [] }
      : fitByName(head.source, cast, { partial, ignore, remedy })
    return {
      source: blocksOf(source),
      ...names,
      facts: () => ({ step, metadata: { ...metadata } }),
      files,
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
