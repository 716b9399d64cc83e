// A layout as one piece: a list of its tensors, or where that would be too long, a table that repeats nothing.
import { z } from 'zod'
import { WeightSyncError } from '../../errors.js'
import { parseStrictJson } from '../../framing/strict-json.js'
import type { DType } from '../../weights/tensors/dtypes.js'
import { Layout, MAX_TENSORS, type TensorSpec } from '../../weights/tensors/layout.js'
import { MAX_PIECE_BYTES } from '../records/model-records.js'
import { canonicalBytes, checkForm, countField } from '../records/record.js'

/** More than any earlier release reads. */
const MOST_LISTED = 300_000
/** Of all names together, in UTF-16 units. */
const MAX_NAME_UNITS = 192 * 2 ** 20

const kindFields = { dtype: z.string(), shape: z.array(z.number()), tiedTo: z.string().optional() }
const listSchema = z.array(z.strictObject({ name: z.string(), ...kindFields }))
/** A name is the first `shared` characters of the one before it, and then its `rest`. */
const tableSchema = z.strictObject({
  kinds: z.array(z.strictObject(kindFields)),
  kindOf: z.array(countField).max(MAX_TENSORS),
  shared: z.array(countField).max(MAX_TENSORS),
  rest: z.array(z.string()).max(MAX_TENSORS),
})
type Table = z.infer<typeof tableSchema>

const tooLong = (): WeightSyncError =>
  new WeightSyncError('too_large', "The tensors' names and shapes take too much room. Shorten the names.")

function tableOf({ tensors }: Layout): Table {
  const table: Table = { kinds: [], kindOf: [], shared: [], rest: [] }
  const kinds = new Map<string, number>()
  let [before, units] = ['', 0]
  for (const { name, dtype, shape, tiedTo } of tensors) {
    const key = JSON.stringify([dtype, shape, tiedTo])
    if (!kinds.has(key)) kinds.set(key, table.kinds.push({ dtype, shape: [...shape], tiedTo }) - 1)
    let shared = 0
    // Only ASCII is shared, so that every language counts alike.
    while (name[shared] === before[shared] && name.charCodeAt(shared) < 0x80) shared++
    table.kindOf.push(kinds.get(key) as number)
    table.shared.push(shared)
    table.rest.push(name.slice(shared))
    before = name
    units += name.length
  }
  if (units > MAX_NAME_UNITS) throw tooLong()
  return table
}

function* specsIn({ kinds, kindOf, shared, rest }: Table): Iterable<TensorSpec> {
  if (rest.reduce((sum, { length }, at) => sum + length + shared[at], 0) > MAX_NAME_UNITS) throw tooLong()
  let name = ''
  for (let at = 0; at < Math.max(kindOf.length, shared.length, rest.length); at++) {
    const kind = kinds[kindOf[at]]
    if (!kind || !(shared[at] <= name.length) || rest[at] === undefined)
      throw new WeightSyncError('bad_record', `A layout's table is not well formed, at tensor ${at}.`)
    name = [name.slice(0, shared[at]), rest[at]].join('')
    yield { name, dtype: kind.dtype as DType, shape: kind.shape, tiedTo: kind.tiedTo }
  }
}

export function encodeLayout(layout: Layout): Uint8Array {
  const list = layout.tensors.length <= MOST_LISTED ? canonicalBytes(layout.tensors) : undefined
  const bytes = list && list.length <= MAX_PIECE_BYTES ? list : canonicalBytes(tableOf(layout))
  if (bytes.length > MAX_PIECE_BYTES) throw tooLong()
  return bytes
}

export function decodeLayout(bytes: Uint8Array, modelBytes: number): Layout {
  const json = parseStrictJson(bytes, 'A layout')
  const layout = new Layout(
    Array.isArray(json)
      ? (checkForm(listSchema, json, 'A layout') as TensorSpec[])
      : specsIn(checkForm(tableSchema, json, 'A layout')),
  )
  if (layout.bytes === modelBytes) return layout
  throw new WeightSyncError(
    'bad_record',
    `A version claims ${modelBytes} bytes of weights, but its layout has ${layout.bytes}.`,
  )
}
