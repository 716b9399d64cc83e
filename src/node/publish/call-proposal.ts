// What `publish` and `rollback` propose.

import { manifestIn } from '../../checkpoints/tree/manifest.js'
import { quote, WeightSyncError } from '../../errors.js'
import { buffersOf, checkBuffers, markBuffers } from '../../history/content/buffer-marks.js'
import { checkChecksum } from '../../history/content/checks.js'
import { refOf } from '../../history/records/model-records.js'
import { idOf } from '../../history/records/record.js'
import { checksumOf, sumsAgree } from '../../weights/codecs/checksum.js'
import { withBase } from '../../weights/patch/with-base.js'
import { castSource, parseCastDType } from '../../weights/tensors/cast.js'
import { type Fit, fitByName, sameTensors } from '../../weights/tensors/fit.js'
import { grownLayout } from '../../weights/tensors/grow.js'
import { type Layout, partOf } from '../../weights/tensors/layout.js'
import { blocksOf, scanOf, type TensorSource } from '../../weights/tensors/source.js'
import type { Published, PublishOptions } from '../api.js'
import type { Loaded, Step } from '../replica/holder.js'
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

/** What the giver says that its tensors sum to must be what they have come to here, unless they were cast. */
async function checkSums(given: TensorSource, made: Layout, blockSums: BigUint64Array): Promise<void> {
  const claimed = await given.sums?.()
  for (const { name, dtype, tiedTo = name } of given.layout.tensors) {
    const sums = made.get(name)?.dtype === dtype ? claimed?.get(tiedTo) : undefined
    if (!sums || sumsAgree(sums, blockSums, made.runOf(name).index)) continue
    const message = `The upload does not give the weights whose sums it ends with, in tensor ${quote(name)}.`
    throw new WeightSyncError('checksum_mismatch', `${message} Nothing was published. Send the weights whole.`)
  }
}

/** Checks the options at once, and gives what fits the weights to the head when their turn has come. */
export function proposeWeights(
  given: TensorSource,
  options: PublishOptions & { since?: string },
): (head: Loaded | undefined) => FittedProposal {
  const { metadata = {}, allowNonFinite, partial, ignore, newLayout, since } = options
  const step = encodeStep(options.step)
  const asGiven = castTo(given, options)
  const dtype = parseCastDType(options.dtype)
  const whole = manifestIn(options.files)?.whole
  checkMetadata(metadata)
  if (options.base !== undefined && (typeof options.base !== 'string' || options.base === ''))
    throw new WeightSyncError('bad_argument', 'The base of a publish is text: MODEL, or MODEL@VERSION.')
  if (partial && newLayout)
    throw new WeightSyncError('bad_argument', 'A publish cannot be partial and have a new layout. Choose one.')
  const remedy = partial ? 'A partial publish needs the same shapes and dtypes.' : LAYOUT_REMEDY
  const fitTo = (head: TensorSource, cast: TensorSource): Fit => {
    const layout = grownLayout(head.layout, cast.layout, { whole, partial, dtype })
    return fitByName({ layout, read: scanOf(head).read }, cast, { partial, whole, ignore, remedy })
  }
  checkBuffers(given.layout, options.buffers)
  return (head) => {
    if (since !== undefined && (!head || idOf(head.version) !== since))
      throw new WeightSyncError('head_moved', `Version ${since.slice(0, 12)} is not the head. Send the weights whole.`)
    const cast = head && since !== undefined ? castTo(withBase(given, head.source), options) : asGiven
    const isNew = !head || (newLayout && !sameTensors(head.source.layout, cast.layout))
    const { source, ...names } = isNew ? { source: cast, missing: [], unexpected: [] } : fitTo(head.source, cast)
    const kept = partial && head?.source.layout === source.layout ? buffersOf(source.layout, head.version) : []
    const marks = markBuffers(source.layout, [...kept, ...(options.buffers ?? [])])
    return {
      source: blocksOf(source),
      ...names,
      facts: () => ({ step, metadata: { ...metadata }, ...marks }),
      check: (blockSums) => checkSums(given, source.layout, blockSums),
      allowNonFinite,
    }
  }
}

/** The step as the patches of a source. */
function patchesOf({ runs }: Step, layout: Layout): TensorSource['patch'] {
  let next = 0
  return async (name, offset) => {
    const rest = partOf(layout.runOf(name), offset, Infinity)
    const { run, patch } = runs[next] ?? {}
    if (run?.index === rest.index) {
      next++
      return patch?.indices && { ...patch, indices: patch.indices, length: run.length }
    }
    const length = run?.tensor === rest.tensor ? run.offset - offset : rest.length
    return { length, indices: new Uint32Array(0), values: new Uint8Array(0) }
  }
}

export function proposeRollback({ version, source, step: way }: Loaded, head: Loaded | undefined): Proposal {
  const { step, metadata, files, buffers } = version
  const layout = head?.version.layout.hash === version.layout.hash ? head.source.layout : source.layout
  const patch = head && way?.from === idOf(head.version) ? patchesOf(way, layout) : undefined
  return {
    source: blocksOf({ layout, read: scanOf(source).read, patch }),
    facts: () => ({ kind: 'rollback', step, metadata, restores: refOf(version), ...(buffers && { buffers }) }),
    allowNonFinite: true,
    files,
    check: (blockSums) => checkChecksum(checksumOf(blockSums), checksumOf(source.blockSums), 'the result'),
  }
}
