import fc from 'fast-check'
import { expect, test } from 'vitest'
import { Assembler } from '../../../src/checkpoints/distributed/assembler.js'
import { checkTiling } from '../../../src/checkpoints/distributed/tiling.js'
import { elementCount } from '../../../src/weights/tensors/layout.js'
import { noise } from '../../weights/codec-samples.js'

const RUNS = { seed: 16, numRuns: 300 }

/** Each cut halves one box along one axis, so the boxes need not form a grid. */
const tilings = fc
  .tuple(
    fc.array(fc.integer({ min: 1, max: 6 }), { maxLength: 4 }),
    fc.array(fc.tuple(fc.nat(), fc.nat(), fc.nat()), { minLength: 2, maxLength: 12 }),
  )
  .map(([shape, cuts]) => {
    const boxes = [{ offsets: shape.map(() => 0), sizes: shape, file: 'a' }]
    for (const [which, along, where] of cuts) {
      const [box, axis] = [boxes[which % boxes.length], along % shape.length]
      if (!(box.sizes[axis] > 1)) continue
      const size = 1 + (where % (box.sizes[axis] - 1))
      const offsets = box.offsets.with(axis, box.offsets[axis] + size)
      const rest = { ...box, offsets, sizes: box.sizes.with(axis, box.sizes[axis] - size) }
      box.sizes = box.sizes.with(axis, size)
      boxes.splice(where % boxes.length, 0, rest)
    }
    return { shape, boxes }
  })

/** The places of a box's elements in the whole tensor, in the box's order. */
const placesOf = (shape, { offsets, sizes }) =>
  shape.reduce(
    (places, size, axis) =>
      places.flatMap((place) => Array.from({ length: sizes[axis] }, (_, i) => place * size + offsets[axis] + i)),
    [0],
  )

function tensorOf({ shape, boxes }, elementBytes, seed = 1) {
  const whole = noise(elementCount(shape) * elementBytes, seed)
  const chunks = boxes.map((box) => {
    const bytes = Buffer.concat(
      placesOf(shape, box).map((at) => whole.subarray(at * elementBytes, (at + 1) * elementBytes)),
    )
    const reads = []
    const read = async (offset, length) => {
      reads.push([offset, offset + length])
      return bytes.subarray(offset, offset + length)
    }
    return { ...box, bytes, reads, open: async () => read }
  })
  return { whole, chunks, type: { dtype: 'U8' as const, elementBytes, shape } }
}

const [widths, bands] = [fc.constantFrom(1, 2, 8), fc.constantFrom(8, 24, 64, 4096)]

test('a tensor that is read in order reads each chunk in order, and once', () =>
  fc.assert(
    fc.asyncProperty(tilings, widths, bands, fc.integer({ min: 1, max: 40 }), async (tiling, width, band, step) => {
      const { whole, chunks, type } = tensorOf(tiling, width)
      const read = new Assembler(band).reader(type, chunks)
      const parts = []
      for (let at = 0; at < whole.length; at += step * width) {
        parts.push(Buffer.from(await read(at, Math.min(step * width, whole.length - at))))
      }
      expect(Buffer.concat(parts).equals(whole)).toBe(true)
      for (const { reads, bytes } of chunks) {
        expect([...reads.map(([from]) => from), bytes.length]).toEqual([0, ...reads.map(([, to]) => to)])
        if (chunks.length > 1) expect(reads.every(([from, to]) => to - from <= band)).toBe(true)
      }
    }),
    RUNS,
  ))

test('two tensors can be read in turns, anywhere', () =>
  fc.assert(
    fc.asyncProperty(
      tilings,
      tilings,
      widths,
      bands,
      fc.array(fc.tuple(fc.nat(1), fc.nat(), fc.nat())),
      async (a, b, width, band, ranges) => {
        const assembler = new Assembler(band)
        const tensors = [tensorOf(a, width, 1), tensorOf(b, width, 2)]
        const readers = tensors.map(({ type, chunks }) => assembler.reader(type, chunks))
        for (const [which, from, count] of ranges) {
          const { whole } = tensors[which]
          const offset = (from * width) % whole.length
          const length = width + ((count * width) % (whole.length - offset))
          expect([...(await readers[which](offset, length))]).toEqual([...whole.subarray(offset, offset + length)])
        }
      },
    ),
    RUNS,
  ))

test('chunks pass only if they hold every element once', () =>
  fc.assert(
    fc.property(
      tilings,
      fc.constantFrom('keep', 'drop', 'repeat', 'move'),
      fc.nat(),
      fc.nat(),
      ({ shape, boxes }, change, which, along) => {
        const box = boxes[which % boxes.length]
        const others = boxes.filter((other) => other !== box)
        const moved = {
          ...box,
          offsets: box.offsets.map((offset, axis) => (axis === along % shape.length ? 0 : offset)),
        }
        const changed = [...others, ...{ keep: [box], drop: [], repeat: [box, box], move: [moved] }[change]]
        const places = changed.flatMap((each) => placesOf(shape, each))
        const check = expect(() => checkTiling('w', shape, changed))
        if (places.length === elementCount(shape) && new Set(places).size === places.length) check.not.toThrow()
        else check.toThrow({ drop: /no shard holds/, repeat: /overlap/, move: /no shard holds|overlap/ }[change])
      },
    ),
    RUNS,
  ))

test('a chunk may not reach past its tensor', () => {
  expect(() => checkTiling('w', [4], [{ offsets: [0], sizes: [5], file: 'a' }])).toThrow(
    /"a" has a shard that lies outside/,
  )
})

test('a check that would take quadratic time is refused', () => {
  const columns = Array.from({ length: 1000 }, (_, at) => [
    { offsets: [0, at], sizes: [at + 1, 1], file: 'a' },
    { offsets: [at + 1, at], sizes: [1000 - at, 1], file: 'a' },
  ])
  expect(() => checkTiling('w', [1001, 1000], columns.flat())).toThrow(/too irregular/)
})
