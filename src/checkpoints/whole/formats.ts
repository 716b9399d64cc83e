// Whether a file that travels as it is reaches as far as its own structure says. What is not recognised passes.
import { basename } from 'node:path'
import { hasCode } from '../../errors.js'
import type { InputFile } from '../input-file.js'
import { decodeText, parsePythonJson } from '../json-text.js'
import { openLegacyContainer } from '../pytorch/containers.js'
import { readZipDirectory } from '../pytorch/zip.js'
import { checkNoStandIn, RECOGNISE_BYTES } from '../recognise.js'
import { cutShort, damaged } from '../refusals.js'
import { readSafetensors } from '../safetensors-file.js'
import { isNeededToLoad } from '../tree/file-kinds.js'
import { Cursor } from './cursor.js'

/** The other files that this one needs: the least size of each, by its path from here, or how many parts there are. */
export interface Needs {
  files?: Map<string, number>
  parts?: number
}

/** By type. 8 is a string, and 9 an array. */
const GGUF_VALUE_BYTES = [1, 1, 2, 2, 4, 4, 4, 1, 0, 0, 8, 8, 8]
/** By ggml's type, the bytes of 256 elements. One that is not known takes one at least. */
// biome-ignore format: a table
const GGML_BYTES = [
  1024, 512, 144, 160, 0, 0, 176, 192, 272, 288, 84, 110, 144, 176, 210, 292, 66, 74, 98, 50, 144, 110, 82, 136, 256,
  512, 1024, 2048, 2048, 56, 512, 0, 0, 0, 54, 66, 0, 0, 0, 136, 144, 36,
]

async function gguf(cursor: Cursor): Promise<Needs> {
  const version = (await cursor.take(8)).subarray(4)
  const uint = (length: number): Promise<number> => cursor.uint(length, version[0] === 0)
  const wide = version[0] === 1 ? 4 : 8
  const settings = new Map<string, number>()
  const [tensors, entries] = [await uint(wide), await uint(wide)]
  async function skipValues(type: number, count: number): Promise<void> {
    if (type !== 8 && type !== 9) return cursor.skip(count * (GGUF_VALUE_BYTES[type] ?? 0))
    while (count-- > 0) await (type === 8 ? cursor.skip(await uint(wide)) : skipValues(await uint(4), await uint(wide)))
  }
  for (let entry = 0; entry < entries; entry++) {
    const length = await uint(wide)
    if (length === 0 || length > 0xffff) throw damaged('its header has a key that is none')
    const [key, type] = [String(await cursor.take(length)), await uint(4)]
    if (GGUF_VALUE_BYTES[type]) settings.set(key, await uint(GGUF_VALUE_BYTES[type]))
    else await skipValues(type, 1)
  }
  let end = 0
  for (let tensor = 0; tensor < tensors; tensor++) {
    await skipValues(8, 1)
    let elements = 1
    for (let axes = await uint(4); axes > 0; axes--) elements *= await uint(wide)
    end = Math.max(end, Math.ceil((elements * (GGML_BYTES[await uint(4)] || 1)) / 256) + (await uint(8)))
  }
  const alignment = settings.get('general.alignment') || 32
  if (end > 0) cursor.file.require(Math.ceil(cursor.at / alignment) * alignment + end)
  return { parts: settings.get('split.count') }
}

/** The numbers of a protobuf message's fields. While one that has a length is yielded, the cursor is at its start. */
async function* fieldsOf(cursor: Cursor, length: number): AsyncGenerator<[field: number, length: number]> {
  const varint = async (scale = 1): Promise<number> => {
    const byte = await cursor.uint(1)
    return (byte & 127) * scale + (byte > 127 && scale < 2 ** 63 ? await varint(scale * 128) : 0)
  }
  for (const end = cursor.at + length; cursor.at < end; ) {
    const key = await varint()
    if (key < 8) throw cutShort('it has zeros in place of its end')
    const [kind, value] = [key & 7, key & 5 ? 0 : await varint()]
    const size = kind === 2 ? value : kind === 1 ? 8 : kind === 5 ? 4 : 0
    const next = cursor.at + size
    cursor.file.require(next)
    yield [key >>> 3, size]
    cursor.at = next
  }
}

async function protobuf(cursor: Cursor, last?: number): Promise<undefined> {
  const seen = new Set<number | undefined>([undefined])
  for await (const [field] of fieldsOf(cursor, cursor.file.size)) seen.add(field)
  if (!seen.has(last)) throw cutShort('its last section is missing')
}

/** A model has a graph (7), whose initializers (5) may have entries (13) that say where their data lies. */
async function onnx(cursor: Cursor): Promise<Needs> {
  const files = new Map<string, number>()
  async function* within(length: number, wanted: number): AsyncGenerator<number> {
    for await (const [field, size] of fieldsOf(cursor, length)) if (field === wanted) yield size
  }
  for await (const graph of within(cursor.file.size, 7))
    for await (const tensor of within(graph, 5)) {
      const texts: string[] = []
      for await (const entry of within(tensor, 13))
        for await (const [, size] of fieldsOf(cursor, entry))
          texts.push(String(await cursor.take(Math.min(size, 4096))))
      const [location, offset, length] = ['location', 'offset', 'length'].map((key) =>
        texts.find((_, at) => texts[at - 1] === key),
      )
      if (location) files.set(location, Math.max(files.get(location) ?? 0, Number(offset ?? 0) + Number(length ?? 0)))
    }
  await protobuf(new Cursor(cursor.file), 8)
  return { files }
}

/** As Flax writes it. */
async function msgpack(cursor: Cursor): Promise<undefined> {
  for (let left = 1; left > 0; left--) {
    const type = await cursor.uint(1)
    const count = (first: number): Promise<number> => cursor.uint(2 ** (type - first), true)
    if (type >= 0x80 && type < 0xa0) left += (type & 15) * (type < 0x90 ? 2 : 1)
    else if (type >= 0xa0 && type < 0xc0) cursor.skip(type & 31)
    else if (type < 0xc4 || type > 0xdf) continue
    else if (type < 0xca) cursor.skip(type < 0xc7 ? await count(0xc4) : (await count(0xc7)) + 1)
    else if (type < 0xd9) cursor.skip([4, 8, 1, 2, 4, 8, 1, 2, 4, 8, 2, 3, 5, 9, 17][type - 0xca])
    else if (type < 0xdc) cursor.skip(await count(0xd9))
    else left += type < 0xde ? await count(0xdb) : 2 * (await count(0xdd))
  }
}

/** Our readers refuse more than the file's own library would. */
const ifCut = (error: unknown): unknown => hasCode(error, 'truncated') && Promise.reject(error)

export async function checkFormat(file: InputFile): Promise<Needs | undefined> {
  const [name, cursor] = [basename(file.path).toLowerCase(), new Cursor(file)]
  const start = (await file.copy(0, Math.min(file.size, RECOGNISE_BYTES))).toString('latin1')
  const endsWith = async (end: string): Promise<boolean> =>
    String(await file.copy(file.size - end.length, end.length)) === end
  if (/^GGUF(\W\0\0\0|\0\0\0\W|\W{0,3}$)/.test(start)) return gguf(cursor)
  if (/\.(gguf|onnx|safetensors|h5|tflite)$/.test(name) && /^(\0+|GG?U?)$/.test(start))
    throw cutShort('it has no header')
  if (name.endsWith('.onnx') && start[0] === '\b') return onnx(cursor)
  if (/\.(pb|mlmodel)$/.test(name) && '\b\n'.includes(start[0])) return protobuf(cursor)
  if (name.endsWith('.msgpack')) return msgpack(cursor)
  if (start.startsWith('PK\x03\x04')) await readZipDirectory(file).catch(ifCut)
  else if (name.endsWith('.safetensors') && start[8] === '{') await readSafetensors(file).catch(ifCut)
  else if (start.startsWith('\x89HDF')) {
    // The superblock has the address of the file's end, after two others.
    const version = (await cursor.take(9))[8]
    const width = start.charCodeAt(version < 2 ? 13 : 9) || 8
    cursor.at = (version < 2 ? 24 + 4 * version : 12) + 2 * width
    file.require(await cursor.uint(width))
  } else if (start.startsWith('\x93NUMPY')) {
    cursor.skip(8)
    const header = String(await cursor.take(Math.min(2 ** 20, await cursor.uint(start[6] === '\x01' ? 2 : 4))))
    const [, width = 0, shape = ''] = /'descr': '.[a-zS](\d+)'.*'shape': \((.*)\)/.exec(header) ?? []
    cursor.skip((shape.match(/\d+/g) ?? []).map(Number).reduce((bytes, size) => bytes * size, Number(width)))
  } else if (start.startsWith('ustar', 257)) {
    if (file.size % 512 !== 0 || !(await endsWith('\0'.repeat(512)))) throw cutShort('the archive has no end')
  } else if (start[0] === '\x80' && start.includes('l\xfc\x9cF\xf9 j\xa8P\x19')) {
    await openLegacyContainer(file).catch(ifCut)
  } else if (start[0] === '\x80' && /\.(pkl|joblib|pdparams)$/.test(name) && !(await endsWith('.'))) {
    throw cutShort('the pickle has no end')
  }
  return undefined
}

/** Whether it ends inside what it began with. So lines of JSON pass, and so do comments. */
function isOpenJson(text: string): boolean {
  let [depth, isString] = [0, false]
  for (let at = 0; at < text.length; at++) {
    const character = text[at]
    if (character === '"') isString = !isString
    else if (isString) at += character === '\\' ? 1 : 0
    else if (character === '{' || character === '[') depth++
    else if (character === '}' || character === ']') depth--
  }
  return depth > 0 && /^\s*[{[]/.test(text)
}

export async function checkCompanion(path: string, bytes: Uint8Array): Promise<void> {
  const text = /\.json$/i.test(path) ? decodeText(bytes) : undefined
  if (text && isOpenJson(text)) throw cutShort('its JSON has no end')
  if (!isNeededToLoad(path) || /(merges\.txt|\.py|\.jinja)$/.test(path)) return
  const held = Buffer.from(bytes.buffer, bytes.byteOffset, bytes.length)
  if (/^[\s\0]*$/.test(text ?? held.toString('latin1', 0, 4096))) throw cutShort('it is empty')
  checkNoStandIn(held.subarray(0, RECOGNISE_BYTES))
  if (text && /"(model_type|peft_type|_class_name)":/.test(text) && !parsePythonJson(text))
    throw damaged('its library cannot read it, since it is not valid JSON')
  // SentencePiece writes its settings (2) after its pieces.
  if (path.endsWith('.model') && bytes[0] === 10) await protobuf(new Cursor(bytesAsFile(held)), 2)
}

const bytesAsFile = (bytes: Buffer): Cursor['file'] => ({
  size: bytes.length,
  copy: async (at, length) => bytes.subarray(at, at + length),
  require(end) {
    if (end > bytes.length) throw cutShort(`it has ${bytes.length} bytes and needs ${end}`)
  },
})
