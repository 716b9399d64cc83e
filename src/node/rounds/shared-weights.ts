// What a learner's weights come to, once they are fitted to their base.
import { quote, WeightSyncError } from '../../errors.js'
import { isNarrow } from '../../weights/merge/carry.js'
import { excludedOwners } from '../../weights/merge/merge.js'
import { type CastDType, castSource } from '../../weights/tensors/cast.js'
import { fileOf, isByteFile } from '../../weights/tensors/file-names.js'
import { fitByName } from '../../weights/tensors/fit.js'
import { Layout, type TensorSpec } from '../../weights/tensors/layout.js'
import type { TensorSource } from '../../weights/tensors/source.js'
import type { ContributeOptions } from '../api.js'
import { castTo } from '../publish/call-proposal.js'

interface Sharing extends Pick<ContributeOptions, 'dtype' | 'keepDtype' | 'partial'> {
  peer: string
  exclude: readonly string[]
}

const ownerOf = ({ name, tiedTo }: TensorSpec): string => tiedTo ?? name

/** Floats in the model's dtypes, except that the `wide` ones are F32. */
function inDTypesOf(model: Layout, given: TensorSource, wide: ReadonlySet<string>, options: Sharing): TensorSource {
  const asAsked = castTo(given, options)
  const casts = new Map<CastDType, TensorSource>()
  const sources = new Map<string, TensorSource>()
  for (const spec of given.layout.tensors) {
    const own = model.get(spec.name)
    const dtype = own && wide.has(ownerOf(own)) ? 'F32' : own?.dtype
    if (!own || !dtype || !(dtype === 'F32' || isNarrow(dtype))) continue
    if (options.dtype !== undefined && asAsked.layout.get(spec.name)?.dtype !== own.dtype) continue
    if (spec.dtype !== dtype && !casts.has(dtype)) casts.set(dtype, castSource(given, dtype))
    sources.set(ownerOf(spec), spec.dtype === dtype ? given : (casts.get(dtype) as TensorSource))
  }
  const sourceOf = (name: string): TensorSource => sources.get(ownerOf(given.layout.get(name) as TensorSpec)) ?? asAsked
  return {
    layout: new Layout(given.layout.tensors.map(({ name }) => sourceOf(name).layout.get(name) as TensorSpec)),
    read: (name, ...range) => sourceOf(name).read(name, ...range),
  }
}

/** It has the base's very layout, unless some narrow tensors were given with more precision. Those are then F32. */
export function sharedWeights(base: TensorSource, given: TensorSource, options: Sharing): TensorSource {
  const { peer, partial, exclude } = options
  // What is excluded stays local: it never leaves this node.
  const local = excludedOwners(base.layout, exclude)
  const isFiner = ({ name, dtype }: TensorSpec): boolean =>
    isNarrow(dtype) && ['F32', 'F64'].includes(given.layout.get(name)?.dtype ?? '')
  const finer = base.layout.tensors.filter(isFiner).map(ownerOf)
  const wide = new Set(finer.filter((name) => !local.has(name)))
  const widen = (spec: TensorSpec): TensorSpec => (wide.has(ownerOf(spec)) ? { ...spec, dtype: 'F32' } : spec)
  const layout = wide.size === 0 ? base.layout : new Layout(base.layout.tensors.map(widen))
  const remedy = `A contribution from ${peer} must have its base's names, shapes and dtypes.`
  const head: TensorSource = { layout, read: (...range) => base.read(...range) }
  const { source } = fitByName(head, inDTypesOf(base.layout, given, wide, options), { partial, remedy })
  return {
    layout,
    async read(name, ...range) {
      const bytes = await (local.has(name) ? base : source).read(name, ...range)
      if (!isByteFile(name) || Buffer.from(bytes).equals(await base.read(name, ...range))) return bytes
      const message = `${quote(fileOf(name))} has changed, but it travels byte for byte and cannot be merged.`
      throw new WeightSyncError('layout_mismatch', `${message} Save it as safetensors, or leave it out with --exclude.`)
    },
  }
}
