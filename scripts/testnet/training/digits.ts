// The data: seven-segment digits, at random places on a small noisy canvas.
import type { Random } from '../random.js'

const CANVAS = { width: 7, height: 8 }
const GLYPH = { width: 5, height: 7 }
const NOISE = 0.24

export const PIXELS = CANVAS.width * CANVAS.height
export const DIGITS = [0, 1, 2, 3, 4, 5, 6, 7, 8, 9]

/** Left, top, width and height of segments a to g. */
const SEGMENTS: Record<string, number[]> = {
  a: [1, 0, 3, 1],
  b: [4, 0, 1, 3],
  c: [4, 4, 1, 3],
  d: [1, 6, 3, 1],
  e: [0, 4, 1, 3],
  f: [0, 0, 1, 3],
  g: [1, 3, 3, 1],
}
const LIT = ['abcdef', 'bc', 'abdeg', 'abcdg', 'bcfg', 'acdfg', 'acdefg', 'abc', 'abcdefg', 'abcdfg']

export interface Example {
  pixels: Float32Array
  digit: number
}

function draw(random: Random, digit: number): Example {
  const pixels = Float32Array.from({ length: PIXELS }, () => NOISE * random.normal())
  const corner =
    random.below(CANVAS.height - GLYPH.height + 1) * CANVAS.width + random.below(CANVAS.width - GLYPH.width + 1)
  for (const segment of LIT[digit]) {
    const [left, top, width, height] = SEGMENTS[segment]
    const ink = random.between(0.7, 1.3)
    for (let y = top; y < top + height; y++)
      for (let x = left; x < left + width; x++) pixels[corner + y * CANVAS.width + x] += ink
  }
  return { pixels, digit }
}

/** As many of each of `digits` as of the others. */
export function drawDigits(random: Random, count: number, digits = DIGITS): Example[] {
  return Array.from({ length: count }, (_, at) => draw(random, digits[at % digits.length]))
}
