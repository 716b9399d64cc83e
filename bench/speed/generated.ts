// A bf16 model of any size, and its sparse steps, made as they are read.
import { Layout, SPAN_BYTES } from '../../src/weights/tensors/layout.js'
import type { TensorSource } from '../../src/weights/tensors/source.js'

const TENSOR_BYTES = 2 ** 27
const UNITS = SPAN_BYTES / 2
/** As in a real step at a learning rate of 3e-6. */
export const CHANGED_SHARE = 0.0065

const bits = new Uint16Array(
  Float32Array.from({ length: 2 * UNITS }, () => 0.04 * (Math.random() + Math.random() + Math.random() - 1.5)).buffer,
).filter((_, at) => at % 2 === 1)
const places = Uint32Array.from({ length: UNITS * CHANGED_SHARE }, () => Math.random() * UNITS).sort()

/** No two spans are alike, so bytes from the wrong place are seen. Each step moves elements of every span by one. */
export function generated(bytes: number, step: number): TensorSource {
  const specs = Array.from({ length: bytes / TENSOR_BYTES }, (_, at) => ({
    name: `layers.${at}.weight`,
    dtype: 'BF16' as const,
    shape: [TENSOR_BYTES / 2 / 4096, 4096],
  }))
  const layout = new Layout(specs)
  const span = new Uint16Array(UNITS)
  const result = new Uint8Array(SPAN_BYTES)
  let made = -1
  const make = (place: number): Uint8Array => {
    if (made !== place) {
      const start = (place * 7919) % UNITS
      span.set(bits.subarray(start, start + UNITS))
      for (let each = 1; each <= step; each++)
        for (let at = 0; at < places.length; at++) span[(places[at] + each * 104_729 + place) & (UNITS - 1)] ^= 1
    }
    made = place
    return new Uint8Array(span.buffer)
  }
  const read: TensorSource['read'] = async (name, offset, length) => {
    const [place, within] = [layout.spans.placeOf(name, offset), offset % SPAN_BYTES]
    const first = make(place).subarray(within, within + length)
    if (first.length === length) return first
    result.set(first)
    result.set(make(place + 1).subarray(0, length - first.length), first.length)
    return result.subarray(0, length)
  }
  return { layout, read }
}

export async function requireEqual(what: string, found: TensorSource, expected: TensorSource): Promise<void> {
  for (const { tensor, offset, length } of expected.layout.spans) {
    const bytes = await found.read(tensor.name, offset, length)
    if (Buffer.compare(bytes, await expected.read(tensor.name, offset, length)) !== 0)
      throw new Error(`${what} differs in ${tensor.name}, in the ${length} bytes from ${offset}.`)
  }
}
