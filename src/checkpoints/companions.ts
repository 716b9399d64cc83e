// The names of a model folder's files, and the rules for the small ones that travel with a version.
import { formatBytes, quote, WeightSyncError } from '../errors.js'

export const MAX_COMPANIONS = 256
export const MAX_COMPANION_BYTES = 64 * 1024 * 1024

export const WEIGHTS_FILE = 'model.safetensors'
export const INDEX_FILE = 'model.safetensors.index.json'

/** Whether `writeCheckpoint` could give a file of weights, or their index, this name. */
function isWeightsName(name: string): boolean {
  return name === WEIGHTS_FILE || name === INDEX_FILE || /^model-\d{5,}-of-\d{5,}\.safetensors$/.test(name)
}

/** Two names are one file on some file system if they fold to the same text. */
function fold(name: string): string {
  return name.normalize('NFKC').toUpperCase().toLowerCase()
}

function faultOfName(name: string): string | undefined {
  if (Buffer.byteLength(name) > 1024) return 'it is longer than 1024 bytes'
  if (/[\p{Cc}\p{Cs}\p{Cf}\u2028\u2029]/u.test(name)) return 'it holds a control character'
  if (/[\\:*?"<>|]/.test(name)) return 'it holds one of \\ : * ? " < > |'
  const parts = name.split('/')
  for (const part of parts) {
    if (part === '' || part === '.' || part === '..') return 'it is not a plain path inside the folder'
    if (part.startsWith('.')) return 'it is hidden'
    if (Buffer.byteLength(part) > 255) return 'a part of it is longer than 255 bytes'
    if (/[. ]$|~\d+(\.[^.]*)?$|^(con|prn|aux|nul|conin\$|conout\$|com\d|lpt\d) *(\.|$)/.test(fold(part))) {
      return 'Windows reserves or rewrites that name'
    }
  }
  return undefined
}

/** The names taken so far in one folder. */
export class FolderNames {
  readonly #files = new Set<string>()
  readonly #folders = new Set<string>()

  /** Takes the name, or says why it cannot be had. */
  claim(name: string): string | undefined {
    const fault = faultOfName(name)
    if (fault) return fault
    const folded = fold(name)
    const folders = [...folded.matchAll(/\//g)].map(({ index }) => folded.slice(0, index))
    if (this.#files.has(folded) || this.#folders.has(folded) || folders.some((folder) => this.#files.has(folder))) {
      return 'it collides with another file, or with the folder of one'
    }
    this.#files.add(folded)
    for (const folder of folders) this.#folders.add(folder)
    return undefined
  }
}

export class CompanionNames extends FolderNames {
  override claim(name: string): string | undefined {
    return isWeightsName(fold(name.split('/')[0])) ? 'the weights are written under that name' : super.claim(name)
  }
}

/** Throws unless these files are few and small, and can all be written inside a folder on Linux, macOS and Windows. */
export function checkCompanions(files: Iterable<[name: string, size: number]>): void {
  const names = new CompanionNames()
  let count = 0
  let bytes = 0
  for (const [name, size] of files) {
    const valid = typeof name === 'string' && Number.isSafeInteger(size) && size >= 0
    const fault = valid ? names.claim(name) : 'it needs a name and a size in bytes'
    if (fault) throw new WeightSyncError('bad_argument', `${quote(String(name))} cannot be a companion file: ${fault}.`)
    bytes += size
    if (++count > MAX_COMPANIONS || bytes > MAX_COMPANION_BYTES) {
      throw new WeightSyncError(
        'too_large',
        `A model can have at most ${MAX_COMPANIONS} companion files, of ${formatBytes(MAX_COMPANION_BYTES)} together. ` +
          'Leave some out.',
      )
    }
  }
}
