import { createHash } from 'node:crypto'
import { cpSync, mkdirSync, mkdtempSync, rmSync, writeFileSync } from 'node:fs'
import { tmpdir } from 'node:os'
import { dirname, join } from 'node:path'
import { fileURLToPath } from 'node:url'
import { crc32 } from 'node:zlib'
import { onTestFinished } from 'vitest'
import { loadWeights } from '../../src/checkpoints/weights-file.js'
import { bytesOf } from '../../src/weights/tensors/tensors.js'

export const fixture = (name) => fileURLToPath(new URL(`../fixtures/${name}`, import.meta.url))
export const sha256 = (data) => createHash('sha256').update(bytesOf(data)).digest('hex')
export const f32 = (...values) => ({ dtype: 'F32' as const, shape: [values.length], data: Float32Array.from(values) })

export function scratch(copyOf?) {
  const folder = mkdtempSync(join(tmpdir(), 'weightsync-checkpoints-'))
  onTestFinished(() => rmSync(folder, { recursive: true, force: true }))
  if (copyOf) cpSync(fixture(copyOf), folder, { recursive: true })
  return folder
}

export function put(folder, name, bytes) {
  mkdirSync(dirname(join(folder, name)), { recursive: true })
  writeFileSync(join(folder, name), bytes)
  return join(folder, name)
}

/** The error that loading gives, which it must. */
export async function refusalOf(path, options?) {
  const error = await loadWeights(path, options).then(
    () => undefined,
    (thrown) => thrown,
  )
  if (!error) throw new Error(`${path} was not refused`)
  return error
}

/** Pickle opcodes, as Latin-1 text. */
export const py = {
  text: (text) => `\x8c${String.fromCharCode(text.length)}${text}`,
  int: (value) => `I${value}\n`,
  tuple: (...items) => `(${items.join('')}t`,
  dict: (entries) =>
    `}(${Object.entries(entries)
      .map(([key, value]) => py.text(key) + value)
      .join('')}u`,
  tensor: (shape, strides, offset = 0) =>
    `ctorch._utils\n_rebuild_tensor_v2\n${py.tuple(
      `${py.tuple(py.text('storage'), 'ctorch\nFloatStorage\n', py.text('0'), py.text('cpu'), py.int(0))}Q`,
      py.int(offset),
      py.tuple(...shape.map(py.int)),
      py.tuple(...strides.map(py.int)),
    )}R`,
}

function fields(...pairs) {
  return Buffer.concat(
    pairs.map(([width, value]) => {
      const bytes = Buffer.alloc(Math.max(8, width))
      bytes.writeBigUInt64LE(BigInt(value))
      return bytes.subarray(0, width)
    }),
  )
}

/** A PyTorch file with one storage, in which every size and offset takes the zip64 form. */
export function torchZip(pickle, storage = new Uint8Array(16)) {
  const parts = []
  const directory = []
  let at = 0
  const entries = { 'a/data.pkl': Buffer.from(`\x80\x04${pickle}.`, 'latin1'), 'a/data/0': storage }
  for (const [name, data] of Object.entries(entries)) {
    const wide = 0xffff_ffff
    parts.push(fields([4, 0x04034b50], [22, 0], [2, name.length], [2, 0]), Buffer.from(name), data)
    directory.push(
      fields([4, 0x02014b50], [12, 0], [4, crc32(data)], [4, wide], [4, wide], [2, name.length], [12, 28], [4, wide]),
      Buffer.from(name),
      fields([2, 1], [2, 24], [8, data.length], [8, data.length], [8, at]),
    )
    at += 30 + name.length + data.length
  }
  const size = Buffer.concat(directory).length
  const end = fields([4, 0x06064b50], [36, 44], [8, size], [8, at], [8, 0x07064b50], [12, at + size], [22, 0x06054b50])
  return Buffer.concat([...parts, ...directory, end])
}
