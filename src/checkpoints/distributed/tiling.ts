import { quote } from '../../errors.js'
import { formatShape } from '../../weights/tensors/layout.js'
import { listNames, refusal } from '../refusals.js'
import { FINISH_OR_COPY } from './file-names.js'
import type { Box } from './saved.js'

/** How often, on average, the sweep may meet each chunk for each axis. Chunks in a grid are met once. */
const MAX_MEETINGS = 64

type Placed = Box & { file: string }

/** Throws unless every element of the tensor lies in exactly one of the chunks, of which none is empty. */
export function checkTiling(name: string, shape: readonly number[], chunks: readonly Placed[]): void {
  const outside = chunks.find(
    ({ offsets, sizes }) =>
      offsets.length !== shape.length ||
      sizes.length !== shape.length ||
      shape.some((size, axis) => offsets[axis] + sizes[axis] > size),
  )
  if (outside) {
    throw refusal(
      `${quote(outside.file)} has a shard that lies outside tensor ${quote(name)} ${formatShape(shape)}; save it again, into an empty folder.`,
    )
  }
  let allowance = MAX_MEETINGS * chunks.length * shape.length

  /** `held` are the chunks that hold `position` along the first axes. Cuts the next axis wherever one begins or ends. */
  function sweep(held: readonly Placed[], position: number[]): void {
    const axis = position.length
    const element = (): string =>
      `element ${formatShape(shape.map((_, at) => position[at] ?? 0))} of tensor ${quote(name)}`
    if (held.length === 0) throw refusal(`no shard holds ${element()}; ${FINISH_OR_COPY}.`)
    if (axis === shape.length) {
      if (held.length === 1) return
      const files = listNames(held.map(({ file }) => file))
      throw refusal(`shards in ${files} overlap at ${element()}; if an older save left files here, remove them.`)
    }
    const start = ({ offsets }: Placed): number => offsets[axis]
    const end = ({ offsets, sizes }: Placed): number => offsets[axis] + sizes[axis]
    const coming = held.toSorted((a, b) => start(b) - start(a))
    let open: Placed[] = []
    for (let at = 0; at < shape[axis]; ) {
      open = open.filter((chunk) => end(chunk) > at)
      while (coming.length > 0 && start(coming[coming.length - 1]) === at) open.push(coming.pop() as Placed)
      allowance -= open.length
      if (allowance < 0) {
        throw refusal(
          `the shards of tensor ${quote(name)} are too irregular to check; save a full state dict.`,
          'too_large',
        )
      }
      sweep(open, [...position, at])
      const next = coming.length > 0 ? start(coming[coming.length - 1]) : shape[axis]
      at = open.reduce((least, chunk) => Math.min(least, end(chunk)), next)
    }
  }
  if (!shape.includes(0)) sweep(chunks, [])
}
