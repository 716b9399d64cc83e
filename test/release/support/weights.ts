// Sample models, and the control API's form of them. It uses neither side's code, so a fault that both share shows too.
import { createHash } from 'node:crypto'

/** 576 KiB in three dtypes. A model is `{ name: { dtype, shape, data } }`, and these functions never change one. */
export function sampleModel(seed = 0) {
  const weight = Float32Array.from({ length: 256 * 512 }, (_, at) => Math.sin(at * (seed + 1) + seed))
  const embed = Uint16Array.from({ length: 64 * 512 }, (_, at) => 0x3c00 + ((at * 31 + seed) % 0x400))
  return {
    weight: { dtype: 'F32', shape: [256, 512], data: weight },
    embed: { dtype: 'BF16', shape: [64, 512], data: embed },
    steps: { dtype: 'I32', shape: [1], data: Int32Array.of(seed) },
  }
}

/** Changes one element in `stride`, from `start` on. So nudges with one stride and different starts never overlap. */
export function nudged(model, start, stride = 500) {
  const next = structuredClone(model)
  for (let at = start; at < next.weight.data.length; at += stride) next.weight.data[at] += 0.25
  for (let at = start; at < next.embed.data.length; at += stride) next.embed.data[at] ^= 1
  return next
}

const bytesOf = ({ buffer, byteOffset, byteLength }) => Buffer.from(buffer, byteOffset, byteLength)

/** A form that `toEqual` compares bit for bit, and prints briefly. */
export function digestOf(model) {
  const digest = ({ dtype, shape, data }) =>
    `${dtype} ${shape} ${createHash('sha256').update(bytesOf(data)).digest('hex')}`
  return Object.fromEntries(Object.entries(model).map(([name, tensor]) => [name, digest(tensor)]))
}

export function toSafetensors(model, metadata = {}) {
  const header = { __metadata__: metadata }
  let end = 0
  for (const [name, { dtype, shape, data }] of Object.entries(model)) {
    header[name] = { dtype, shape, data_offsets: [end, end + data.byteLength] }
    end += data.byteLength
  }
  const text = Buffer.from(JSON.stringify(header))
  const length = Buffer.alloc(8)
  length.writeBigUInt64LE(BigInt(text.length))
  return Buffer.concat([length, text, ...Object.values(model).map(({ data }) => bytesOf(data))])
}

/** Each tensor's `data` is its raw bytes. */
export function fromSafetensors(bytes) {
  const start = 8 + Number(bytes.readBigUInt64LE())
  const { __metadata__: metadata, ...entries } = JSON.parse(bytes.subarray(8, start))
  const model = {}
  for (const [name, { dtype, shape, data_offsets: offsets }] of Object.entries(entries)) {
    model[name] = { dtype, shape, data: bytes.subarray(start + offsets[0], start + offsets[1]) }
  }
  return { model, metadata }
}
