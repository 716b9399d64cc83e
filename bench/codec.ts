// Size and speed of the codecs alone, on two consecutive steps from make_steps.py:
//   node dist/bench/codec.js .cache/steps/bf16-3e-6/step-0{0,1}.safetensors
import { readFileSync } from 'node:fs'
import { decodeBlock, encodeBlock, hasNonFinite } from '../src/weights/codecs/block-codec.js'
import { sumBlock } from '../src/weights/codecs/checksum.js'
import { compressPiece, decompressPiece } from '../src/weights/codecs/link-codec.js'
import { type DType, parseDType } from '../src/weights/tensors/dtypes.js'
import { BLOCK_BYTES } from '../src/weights/tensors/layout.js'

const RUNS = 7

function readBlocks(path: string): { dtype: DType; bytes: Uint8Array }[] {
  const file = readFileSync(path)
  const start = 8 + Number(file.readBigUInt64LE(0))
  const { __metadata__, ...header } = JSON.parse(file.toString('utf8', 8, start))
  return Object.values<{ dtype: string; data_offsets: number[] }>(header).flatMap(
    ({ dtype, data_offsets: [from, to] }) =>
      Array.from({ length: Math.ceil((to - from) / BLOCK_BYTES) }, (_, index) => ({
        dtype: parseDType(dtype),
        bytes: file.subarray(
          start + from + index * BLOCK_BYTES,
          start + Math.min(to, from + (index + 1) * BLOCK_BYTES),
        ),
      })),
  )
}

const sum = (values: number[]): number => values.reduce((total, value) => total + value, 0)

/** Adds up each item's best time, which other work on the machine disturbs least. */
function time<T>(label: string, bytes: number, items: T[], work: (item: T, index: number) => unknown): void {
  const best = items.map(() => Number.POSITIVE_INFINITY)
  for (let run = 0; run < RUNS; run++) {
    items.forEach((item, index) => {
      const start = performance.now()
      work(item, index)
      best[index] = Math.min(best[index], performance.now() - start)
    })
  }
  console.log(
    `${label.padEnd(16)}${sum(best).toFixed(1).padStart(8)} ms ${(bytes / sum(best) / 1000).toFixed(0).padStart(6)} MB/s`,
  )
}

const [basePath, nextPath] = process.argv.slice(2)
if (!nextPath) {
  console.error('Usage: node dist/bench/codec.js BASE.safetensors NEXT.safetensors')
  process.exit(2)
}
const base = readBlocks(basePath)
const next = readBlocks(nextPath)
const total = sum(base.map((block) => block.bytes.length))

const encoded = base.map(({ dtype, bytes }, i) => {
  const block = { ...encodeBlock(dtype, bytes, next[i].bytes) }
  block.bytes = block.bytes.slice()
  const result = decodeBlock(dtype, bytes, block)
  if (Buffer.compare(result, next[i].bytes) !== 0) throw new Error(`Block ${i} did not survive.`)
  return block
})
const size = sum(encoded.map((block) => block.bytes.length))
const changed = sum(encoded.map((block) => block.changed))
console.log(`${total} bytes, ${changed} units changed: ${size} bytes, ${(size / changed).toFixed(3)} a change`)
time('sumBlock', total, base, ({ bytes }) => sumBlock(bytes))
time('hasNonFinite', total, base, ({ dtype, bytes }) => hasNonFinite(dtype, bytes))
time('encodeBlock', total, base, ({ dtype, bytes }, i) => encodeBlock(dtype, bytes, next[i].bytes))
time('decodeBlock', total, base, ({ dtype, bytes }, i) => decodeBlock(dtype, bytes, encoded[i]))

const pieces = Array.from({ length: Math.ceil(next.length / 4) }, (_, index) =>
  Buffer.concat(next.slice(index * 4, index * 4 + 4).flatMap(({ bytes }) => [new Uint8Array(8), bytes])),
)
const compressed = pieces.map((piece, i) => {
  const bytes = compressPiece(piece)
  if (bytes && !piece.equals(decompressPiece(bytes, piece.length))) throw new Error(`Piece ${i} did not survive.`)
  return bytes
})
const sent = sum(compressed.map((bytes, i) => (bytes ?? pieces[i]).length))
console.log(`A snapshot compresses to ${((100 * sent) / total).toFixed(1)}%`)
time('compressPiece', total, pieces, (piece) => compressPiece(piece))
time('decompressPiece', total, compressed, (bytes, i) => bytes && decompressPiece(bytes, pieces[i].length))
