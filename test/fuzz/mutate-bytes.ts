import type { Random } from '../../scripts/testnet/random.js'

/** Long enough for a cost that grows with the square of the input to show. */
const MAX_REPEATED_BYTES = 128 * 1024

/** From 1 to `most`, with each order of magnitude as likely as the next. */
export const span = (random: Random, most: number): number => Math.floor((most + 1) ** random.between(0, 1)) || 1

export function noise(random: Random, length: number): Buffer {
  return Buffer.alloc(length).map(() => random.word()) as Buffer
}

function rewriteInteger(bytes: Buffer, at: number, random: Random): Buffer {
  const field = bytes.subarray(at, at + random.pick([1, 2, 3, 4, 4, 8]))
  const littleEndian = random.chance(0.5)
  if (littleEndian) field.reverse()
  const old = field.reduce((sum, byte) => (sum << 8n) | BigInt(byte), 0n)
  const edges = [old, old, 0n, 1n << BigInt(random.below(field.length * 8)), BigInt(bytes.length - at)]
  let value = random.pick(edges) + BigInt(random.chance(0.7) ? random.below(3) - 1 : random.below(65) - 32)
  for (let i = field.length - 1; i >= 0; i--, value >>= 8n) field[i] = Number(value & 255n)
  if (littleEndian) field.reverse()
  return bytes
}

/** One change that knows nothing of the format. `other` is another input to borrow from. */
export function mutateBytes(input: Buffer, random: Random, other: Buffer, words: string[] = []): Buffer {
  const bytes = Buffer.from(input)
  // Headers stand at either end.
  const near = span(random, bytes.length) - 1
  const at = random.pick([near, Math.max(0, bytes.length - 1 - near), random.below(bytes.length + 1)])
  const splice = (removed: number, added: Uint8Array) =>
    Buffer.concat([bytes.subarray(0, at), added, bytes.subarray(at + removed)])
  const put = (added: Uint8Array) => splice(random.chance(0.5) ? added.length : 0, added)
  const partOf = (source: Buffer) => source.subarray(random.below(source.length)).subarray(0, span(random, 512))
  const flip = () => splice(1, Buffer.of(bytes[at] ^ (1 << random.below(8))))
  const repeat = () => {
    const part = bytes.subarray(at, at + span(random, 64))
    const length = part.length * span(random, random.chance(0.1) ? MAX_REPEATED_BYTES / (part.length || 1) : 8)
    return splice(0, Buffer.alloc(length, length > 0 ? part : 0))
  }
  return random.pick([
    flip,
    flip,
    () => splice(1, noise(random, 1)),
    () => rewriteInteger(bytes, at, random),
    () => rewriteInteger(bytes, at, random),
    () => put(noise(random, span(random, 8))),
    () => put(Buffer.alloc(span(random, 64), random.pick([0, 255]))),
    () => put(partOf(bytes)),
    () => put(partOf(other)),
    () => (words.length > 0 ? put(Buffer.from(random.pick(words), 'latin1')) : flip()),
    () => splice(span(random, random.chance(0.8) ? 16 : bytes.length), Buffer.of()),
    repeat,
  ])()
}
