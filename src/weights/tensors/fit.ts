import { quote, WeightSyncError } from '../../errors.js'
import { fileOf, filesOf, mainTensors } from './file-names.js'
import { formatShape, Layout, sameShape, type TensorSpec, tensorBytes } from './layout.js'
import { matchByName } from './match.js'
import type { TensorSource } from './source.js'

export interface Fit {
  /** In the head's layout. */
  source: TensorSource
  missing: string[]
  unexpected: string[]
}

const LISTED = 8

function list(items: string[], separator = ', '): string {
  return items.slice(0, LISTED).join(separator) + (items.length > LISTED ? ` and ${items.length - LISTED} more` : '')
}

/**
 * Matches given weights to the head's layout by name. Any name of a tied group supplies the group. With `partial`,
 * what is not given is read from `head`. So is a file of which nothing is given, unless the `whole` folder is.
 */
export function fitByName(
  head: TensorSource,
  given: TensorSource,
  options: { partial?: boolean; whole?: boolean; ignore?: readonly string[]; remedy: string },
): Fit {
  const { groups, missing, otherShape, otherDType, ...match } = matchByName(head.layout, given.layout.tensors)
  // A file holds one name of each tie, and a module all of them.
  const supplied = new Set([...groups.values()].flat().map(({ name, tiedTo }) => tiedTo ?? name))
  const unexpected = match.unexpected.filter((name) => !supplied.has(given.layout.get(name)?.tiedTo ?? name))
  const files = filesOf(given.layout.tensors)
  const lacking = options.whole || groups.size === 0 ? missing : missing.filter((name) => files.has(fileOf(name)))
  const shapes = otherShape.map(
    ({ given: { name, shape }, expected }) =>
      `tensor ${quote(name)} has shape ${formatShape(shape)}, not ${formatShape(expected.shape)}`,
  )
  const dtypes = otherDType.map(
    ({ given: { name, dtype }, expected }) => `tensor ${quote(name)} is ${dtype}, not ${expected.dtype}`,
  )

  const differences = [list(shapes, '; '), list(dtypes, '; ')]
  if (!options.partial || (groups.size === 0 && missing.length > 0)) {
    if (lacking.length > 0) differences.push(`missing ${list(lacking.map(quote))}`)
    if (unexpected.length > 0) differences.push(`unexpected ${list(unexpected.map(quote))}`)
  }
  if (differences.some(Boolean)) {
    throw new WeightSyncError(
      shapes.length > 0 ? 'shape_mismatch' : 'layout_mismatch',
      `The weights do not fit the model: ${differences.filter(Boolean).join('; ')}. ${options.remedy}`,
      { details: { missing, unexpected } },
    )
  }

  const read: TensorSource['read'] = async (name, offset, length) => {
    const group = groups.get(head.layout.get(name)?.tiedTo ?? name)
    if (!group) return head.read(name, offset, length)
    const [first, ...copies] = new Set(group.map((spec) => spec.tiedTo ?? spec.name))
    const bytes = await given.read(first, offset, length)
    if (copies.length === 0) return bytes
    const kept = new Uint8Array(bytes)
    for (const copy of copies) {
      if (Buffer.compare(kept, await given.read(copy, offset, length)) === 0) continue
      throw new WeightSyncError(
        'layout_mismatch',
        `Tensors ${quote(first)} and ${quote(copy)} are tied in the model, but differ here. ${options.remedy}`,
      )
    }
    return kept
  }
  const patch: TensorSource['patch'] = async (name, offset) => {
    const spec = head.layout.get(name) as TensorSpec
    const owners = groups.get(spec.tiedTo ?? name)?.map((each) => each.tiedTo ?? each.name)
    if (!owners) return { length: tensorBytes(spec) - offset, indices: new Uint32Array(0), values: new Uint8Array(0) }
    return owners.every((owner) => owner === owners[0]) ? given.patch?.(owners[0], offset) : undefined
  }
  const reported = (name: string): boolean => !options.ignore?.some((prefix) => name.startsWith(prefix))
  return {
    source: { layout: head.layout, read, patch },
    missing: missing.filter(reported),
    unexpected: unexpected.filter(reported),
  }
}

/** SPFC 1 has no names, so its tensors take those at the same positions in `named`. */
export function nameByPosition(source: TensorSource, tensors: readonly TensorSpec[]): TensorSource {
  const given = source.layout.tensors
  const named = given.length === tensors.length ? tensors : mainTensors(tensors)
  if (given.length !== named.length) {
    throw new WeightSyncError(
      'layout_mismatch',
      `The SPFC 1 checkpoint has ${given.length} tensor(s), and the model has ${named.length}. It has no names, so give every tensor, in the model's order.`,
    )
  }
  const original = new Map(named.map(({ name }, at) => [name, given[at].name]))
  return {
    layout: new Layout(given.map((spec, at) => ({ ...spec, name: named[at].name }))),
    read: (name, offset, length) => source.read(original.get(name) as string, offset, length),
  }
}

/** A warning if a sender who goes by its module's order would put tensors in the wrong places, though they fit. */
export function orderTrap(named: readonly TensorSpec[]): string | undefined {
  const pattern = ({ name }: TensorSpec): string => name.replace(/\d+/g, '#')
  const natural = new Intl.Collator('en', { numeric: true })
  const last = new Map<string, TensorSpec>()
  for (const spec of named) {
    const before = last.get(pattern(spec))
    if (before && natural.compare(before.name, spec.name) > 0 && sameShape(before.shape, spec.shape)) {
      return `SPFC 1 has no names, so it is matched in the model's order, where ${quote(before.name)} comes before ${quote(spec.name)}. If it was written in a module's order, tensors land in the wrong places. Use SPFC 2 or safetensors, which have names.`
    }
    last.set(pattern(spec), spec)
  }
  return undefined
}

/** Whether `given` has the same names, dtypes, shapes and ties as `head`, in any order. */
export function sameTensors(head: Layout, given: Layout): boolean {
  return (
    head.tensors.length === given.tensors.length &&
    head.tensors.every(({ name, dtype, shape, tiedTo }) => {
      const spec = given.get(name)
      return spec?.dtype === dtype && spec.tiedTo === tiedTo && sameShape(spec.shape, shape)
    })
  )
}
