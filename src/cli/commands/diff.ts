import { existsSync } from 'node:fs'
import { formatBytes } from '../../errors.js'
import { nameByPosition, orderTrap } from '../../weights/tensors/fit.js'
import type { TensorSpec } from '../../weights/tensors/layout.js'
import { type Comparison, compare, type Side } from '../compare.js'
import type { Context } from '../context.js'
import { count, percent, significant, table } from '../format.js'
import { type ReadingOptions, withCheckpoint, withVersion } from '../weights-input.js'

interface Operand {
  side: Side
  nameless: boolean
}

/** `--key` passes over formats that have no keys: such a file is what a training checkpoint is usually compared with. */
async function keyFor(context: Context, path: string, key: string | undefined): Promise<string | undefined> {
  if (key === undefined) return undefined
  const format = await withCheckpoint(context, path, { isLocal: true }, async ({ format }) => format).catch(() => '')
  return /^(safetensors|spfc)/.test(format) ? undefined : key
}

/** A path that exists wins over MODEL@VERSION. */
async function withOperand<T>(
  context: Context,
  text: string,
  options: ReadingOptions & { head?: readonly TensorSpec[] },
  use: (operand: Operand) => Promise<T>,
): Promise<T> {
  const [, model, at] = /^(.+)@([^@/\\]+)$/s.exec(text) ?? []
  if (model === undefined || existsSync(text)) {
    const key = await keyFor(context, text, options.key)
    return withCheckpoint(context, text, { ...options, key, isLocal: true }, (side) => {
      context.out.note(...side.notes)
      return use({ side, nameless: side.format === 'spfc1' })
    })
  }
  const query = { at: at.toLowerCase() === 'head' ? undefined : at }
  return withVersion(context, model, query, ({ source }) => use({ side: source, nameless: false }))
}

function named({ out }: Context, { side, nameless }: Operand, other: Operand): Side {
  if (!nameless || other.nameless) return side
  const trap = orderTrap(other.side.layout.tensors)
  if (trap) out.note(`warning: ${trap}`)
  return nameByPosition(side, other.side.layout.tensors)
}

function lines(comparison: Comparison, a: string, b: string): string[] {
  const { compared, elements, changedElements, changed, deltaBytes, bytes, movement } = comparison
  if (comparison.identical) return [`Identical: ${count(compared, 'tensor')}, ${count(elements, 'element')}.`]
  const rows = changed.map((tensor) => [
    tensor.name,
    count(tensor.changedElements),
    percent(tensor.changedElements, tensor.elements),
    significant(tensor.movement),
  ])
  const layout = table([
    ...comparison.onlyInA.map((name) => [name, `only in ${a}`]),
    ...comparison.onlyInB.map((name) => [name, `only in ${b}`]),
    ...comparison.mismatched.map((tensor) => [tensor.name, `${tensor.a} against ${tensor.b}`]),
  ])
  if (changed.length === 0) {
    return [
      ...layout,
      '',
      compared > 0 ? `The other ${count(compared, 'tensor')} match.` : 'No tensor can be compared.',
    ]
  }
  return [
    ...table([['TENSOR', 'CHANGED', 'SHARE', 'L2'], ...rows], [1, 2, 3]),
    ...(layout.length > 0 ? ['', ...layout] : []),
    '',
    `${count(changedElements)} of ${count(elements, 'element')} differ (${percent(changedElements, elements)}), in ${changed.length} of ${count(compared, 'tensor')}.`,
    `They moved by an L2 norm of ${significant(movement)}. As a delta that is ${formatBytes(deltaBytes)}, ${percent(deltaBytes, bytes)} of a copy.`,
  ]
}

export async function diff(
  context: Context,
  a: string,
  b: string,
  options: ReadingOptions & { exitCode?: boolean },
): Promise<void> {
  const { out, signal } = context
  const onBytes = (done: number, total: number): void => out.progress({ phase: 'read', done, total }, 'Comparing')
  const comparison = await withOperand(context, a, options, (first) =>
    withOperand(context, b, { ...options, head: first.side.layout.tensors }, (second) =>
      compare(named(context, first, second), named(context, second, first), { signal, onBytes }),
    ),
  )
  out.result(comparison, lines(comparison, a, b))
  if (options.exitCode && !comparison.identical) process.exitCode = 1
}
