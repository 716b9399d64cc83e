// The changes of layout that need nobody's leave.
import type { CastDType } from './cast.js'
import { fileOf, filesOf, isByteFile } from './file-names.js'
import { isFloat } from './floats.js'
import { Layout, sameShape, type TensorSpec } from './layout.js'

export interface GrowOptions {
  /** `given` is all of the model's folder. */
  whole?: boolean
  partial?: boolean
  /** What `given` was cast to. */
  dtype?: CastDType
}

/**
 * The head's layout, or else a new one in which files have joined the folder, files that are not parsed have changed
 * size or left it, and tensors that an earlier cast changed are spared. It never makes one model into another.
 */
export function grownLayout(head: Layout, given: Layout, { whole, partial, dtype }: GrowOptions): Layout {
  const held = filesOf(head.tensors)
  const allBytes = [head, given].every(({ tensors }) => tensors.every(({ name }) => isByteFile(name)))
  if (!(allBytes && whole) && ![...filesOf(given.tensors)].some((file) => held.has(file))) return head

  const changes = new Map<string, Pick<TensorSpec, 'dtype' | 'shape'>>()
  for (const spec of given.tensors) {
    const old = head.get(spec.name)
    if (!old) continue
    const resized = isByteFile(spec.name) && !sameShape(old.shape, spec.shape)
    const spared = old.dtype === dtype && spec.dtype !== dtype && isFloat(spec.dtype)
    if (resized) changes.set(spec.name, { dtype: spec.dtype, shape: spec.shape })
    else if (spared) changes.set(old.tiedTo ?? old.name, { dtype: spec.dtype, shape: old.shape })
  }
  const kept = head.tensors.filter(({ name }) => !whole || !isByteFile(name) || given.get(name))
  const added = partial ? [] : given.tensors.filter(({ name }) => !held.has(fileOf(name)))
  if (changes.size === 0 && added.length === 0 && kept.length === head.tensors.length) return head
  return new Layout([...kept.map((spec) => ({ ...spec, ...changes.get(spec.tiedTo ?? spec.name) })), ...added])
}
