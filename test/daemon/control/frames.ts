// A client's side of the patch stream, written from docs/control-api.md and not from the daemon's code.
import { sumBlock } from '../../../src/weights/codecs/checksum.js'
import { unitBytes } from '../../../src/weights/tensors/dtypes.js'
import { tensorBytes } from '../../../src/weights/tensors/layout.js'

export const SPAN = 2 ** 21
const BLOCK = 2 ** 18

export const raw = (data) => Buffer.from(data.buffer, data.byteOffset, data.byteLength)
const pad = (bytes) => Buffer.concat([bytes, Buffer.alloc(-bytes.length & 7)])

export function frame(type, { tensor = 0, offset = 0, length = 0, count = 0 } = {}, ...parts) {
  const header = Buffer.alloc(24)
  header.writeUInt32LE(type)
  header.writeUInt32LE(tensor, 4)
  header.writeBigUInt64LE(BigInt(offset), 8)
  header.writeUInt32LE(length, 16)
  header.writeUInt32LE(count, 20)
  return Buffer.concat([header, ...parts.map((part) => pad(raw(part)))])
}

export const text = (json) => frame(1, { length: Buffer.byteLength(json) }, Buffer.from(json))
export const listing = (tensors, rest = {}) =>
  text(
    JSON.stringify({
      tensors: Object.entries(tensors).map(([name, { data, ...spec }]) => ({ name, ...spec })),
      ...rest,
    }),
  )
export const whole = (tensor, data, offset = 0) => frame(2, { tensor, offset, length: data.byteLength }, data)
export const patch = (tensor, length, indices = [], values = new Uint8Array(0), offset = 0) =>
  frame(3, { tensor, offset, length, count: indices.length }, Uint32Array.from(indices), values)

export function sumsOf(tensors) {
  const sums = []
  for (const { data, tiedTo } of Object.values(tensors))
    for (let at = 0; !tiedTo && at < data.byteLength; at += BLOCK)
      sums.push(sumBlock(raw(data).subarray(at, at + BLOCK)))
  return BigUint64Array.from(sums)
}

export const end = (tensors = {}) => frame(4, { count: sumsOf(tensors).length }, sumsOf(tensors))

/** Applies a download to `held`, which has bytes by name. `runs` says what came. */
export function applyDownload(body, held) {
  let at = 0
  const take = (length) => {
    const start = at
    at += length + (-length & 7)
    return body.subarray(start, start + length)
  }
  const facts = JSON.parse(String(take(take(24).readUInt32LE(16))))
  const owners = facts.tensors.filter(({ tiedTo }) => !tiedTo)
  if (facts.complete) held = Object.fromEntries(owners.map((spec) => [spec.name, Buffer.alloc(tensorBytes(spec))]))
  for (const runs = []; ; ) {
    const [type, tensor, offset, , length, count] = new Uint32Array(new Uint8Array(take(24)).buffer)
    if (type === 4) {
      const sums = new BigUint64Array(new Uint8Array(take(8 * count)).buffer)
      return { ...facts, held, runs, sums, rest: body.length - at }
    }
    const { name, dtype } = facts.tensors[tensor]
    runs.push({ name, offset, length, ...(type === 3 && { count }) })
    if (type === 2) take(length).copy(held[name], offset)
    const unit = unitBytes(dtype)
    const [indices, values] = [take(4 * count), take(unit * count)]
    for (let i = 0; i < count; i++)
      values.copy(held[name], offset + unit * indices.readUInt32LE(4 * i), unit * i, unit * (i + 1))
  }
}
