// How two layouts' tensors correspond by name. What is an error, and how it is worded, is each caller's to say.
import { type Layout, sameShape, type TensorSpec } from './layout.js'

export interface Mismatch {
  expected: TensorSpec
  given: TensorSpec
}

export interface Match {
  /** For each untied tensor that is expected, the given tensors that name it or one tied to it. */
  groups: Map<string, TensorSpec[]>
  /** Expected, and given under no name of their tie. */
  missing: string[]
  unexpected: string[]
  otherShape: Mismatch[]
  otherDType: Mismatch[]
}

export function matchByName(layout: Layout, tensors: readonly TensorSpec[]): Match {
  const byName = new Map(tensors.map((spec) => [spec.name, spec]))
  const groups = new Map<string, TensorSpec[]>()
  for (const { name, tiedTo = name } of layout.tensors) {
    const given = byName.get(name)
    if (given) groups.set(tiedTo, [...(groups.get(tiedTo) ?? []), given])
  }
  const pairs = tensors.flatMap((given) => {
    const expected = layout.get(given.name)
    return expected ? { expected, given } : []
  })
  return {
    groups,
    missing: layout.tensors.filter(({ name, tiedTo }) => !groups.has(tiedTo ?? name)).map(({ name }) => name),
    unexpected: tensors.filter(({ name }) => !layout.get(name)).map(({ name }) => name),
    otherShape: pairs.filter(({ expected, given }) => !sameShape(expected.shape, given.shape)),
    otherDType: pairs.filter(({ expected, given }) => expected.dtype !== given.dtype),
  }
}
