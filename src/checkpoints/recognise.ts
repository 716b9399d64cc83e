import { decodeText } from './json-text.js'
import { cutShort, foreign, refusal, unsupported } from './refusals.js'

export const RECOGNISE_BYTES = 512

export type FileKind = 'safetensors' | 'zip' | 'pickle' | 'spfc' | 'json'

const UNPACK = 'unpack it first'
const CONVERT = 'load it with its own library and save it as safetensors'

/** What people hand in by mistake: its first bytes, where they stand, what it is, and the remedy. */
const OTHER_FORMATS: [magic: string, at: number, name: string, remedy: string][] = [
  ['GGUF', 0, 'a GGUF file', 'use the safetensors or PyTorch checkpoint that it was made from'],
  ['\x89HDF', 0, 'an HDF5 (Keras) file', CONVERT],
  ['\x93NUMPY', 0, 'a NumPy array', CONVERT],
  ['\x1f\x8b', 0, 'compressed with gzip', UNPACK],
  ['\x28\xb5\x2f\xfd', 0, 'compressed with zstd', UNPACK],
  ['\xfd7zXZ', 0, 'compressed with xz', UNPACK],
  ['BZh', 0, 'compressed with bzip2', UNPACK],
  ['ustar', 257, 'a tar archive, not a file from torch.save', UNPACK],
]

/** Refuses what a failed download leaves in place of a file. */
export function checkNoStandIn(start: Buffer): void {
  if (start.length === 0) throw cutShort('it is empty')
  const text = decodeText(start).trimStart()
  if (/^version https:\/\/(git-lfs|hawser)\./.test(text)) {
    throw refusal('it is a Git LFS pointer, not the weights; run `git lfs pull` to fetch them.')
  }
  if (/^<(!doctype|!--|\?xml|html|head|body|error)/i.test(text)) {
    throw refusal(
      'it is an HTML or XML page, not the weights; check the address and your access, and download it again.',
    )
  }
}

/** Tells a file's format from its first `RECOGNISE_BYTES` bytes, or says what it is instead. */
export function recognise(start: Buffer): FileKind {
  const has = (magic: string, at = 0): boolean => start.toString('latin1', at, at + magic.length) === magic
  if (has('SPFC')) return 'spfc'
  // A header's length can begin like any other magic, so this comes before them.
  if (has('\0\0\0{', 5)) return 'safetensors'
  if (has('PK\x03\x04')) return 'zip'
  if (start[0] === 0x80 && start[1] >= 2 && start[1] <= 5) return 'pickle'

  checkNoStandIn(start)
  const text = decodeText(start).trimStart()
  // An index that was edited by hand may start with a comment, and is best told that it is not valid JSON.
  if (/^(\{\s*["'}/]|\/[/*]|```)/.test(text)) return 'json'
  for (const [magic, at, name, remedy] of OTHER_FORMATS) {
    const cause = `it is ${name}; ${remedy}.`
    if (has(magic, at)) throw remedy === UNPACK ? unsupported(cause) : foreign(cause, true)
  }
  if (start.length < 9) throw cutShort(`it has only ${start.length} bytes`)
  if (start.every((byte) => byte === 0)) throw cutShort('it starts with zeros, like an unfinished download')
  if (/^\0\0\0\0[ \t\r\n]+\{/.test(start.toString('latin1', 4))) return 'safetensors'
  throw foreign('it is not a safetensors, PyTorch or SPFC file.')
}
