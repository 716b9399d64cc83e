// Which tensors a cast changes.
import { quote, WeightSyncError } from '../../errors.js'
import { excludedOwners, isExcluded } from '../merge/merge.js'
import { DTYPES } from './dtypes.js'
import type { Layout, TensorSpec } from './layout.js'

const SCALE = /(scale|absmax|amax|quant_map)[^.]*$|scale\.weight$/

const parentOf = (name: string): string => name.slice(0, name.lastIndexOf('.') + 1)

const isWideFloat = ({ dtype }: TensorSpec): boolean => DTYPES[dtype].kind === 'float' && DTYPES[dtype].bits >= 16

/** Floats of 8 bits or fewer, and matrices of integers. */
function isQuantized(spec: TensorSpec): boolean {
  const { kind } = DTYPES[spec.dtype]
  return kind === 'float' ? !isWideFloat(spec) : kind === 'integer' && spec.dtype !== 'I64' && spec.shape.length > 1
}

/** The scales of a module that has quantized weights, or whose parts have. */
function scalesOf({ tensors }: Layout): TensorSpec[] {
  const modules = new Set<string>()
  for (const { name } of tensors.filter(isQuantized)) {
    for (let parent = parentOf(name); !modules.has(parent); parent = parentOf(parent.slice(0, -1))) modules.add(parent)
  }
  return tensors.filter(({ name }) => {
    const at = name.search(SCALE)
    return at >= 0 && modules.has(parentOf(name.slice(0, at)).replace(/(^|\.)weight\.$/, '$1'))
  })
}

/** The owners of the floats of 16 bits or more, less the scales of quantized weights and those that `keep` matches. */
export function ownersToCast(layout: Layout, keep: readonly string[] = []): Set<string> {
  if (!Array.isArray(keep) || keep.some((pattern) => typeof pattern !== 'string')) {
    throw new WeightSyncError('bad_argument', '`keepDtype` must be an array of tensor names or patterns.')
  }
  const idle = keep.find((pattern) => !layout.tensors.some(({ name }) => isExcluded(name, [pattern])))
  if (idle !== undefined) {
    const remedy = 'A pattern covers the whole name, and * matches anything, as in "*.router.*".'
    throw new WeightSyncError('bad_argument', `No tensor matches ${quote(idle)}, whose dtype was to be kept. ${remedy}`)
  }
  const kept = excludedOwners(layout, keep)
  for (const { name, tiedTo = name } of scalesOf(layout)) kept.add(tiedTo)
  return new Set(layout.owners.flatMap((spec) => (isWideFloat(spec) && !kept.has(spec.name) ? spec.name : [])))
}
