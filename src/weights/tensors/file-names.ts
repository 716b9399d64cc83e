// A model's main weights have plain names. Any other file's are `PATH::NAME`, and a file that is not parsed is `PATH::`.
import type { TensorSpec } from './layout.js'

/** The file of the tensors that have plain names. */
export const MAIN = ''

const QUALIFIED = /^([^:]+\.safetensors)::|^([^:]+)::$/

export const qualify = (file: string, name: string): string => (file === MAIN ? name : `${file}::${name}`)

export function fileOf(name: string): string {
  const [, parsed, unparsed] = (name.includes('::') && QUALIFIED.exec(name)) || []
  return parsed ?? unparsed ?? MAIN
}

export const nameInFile = (name: string): string => name.slice(qualify(fileOf(name), '').length)

export const isByteFile = (name: string): boolean => name.endsWith('::') && nameInFile(name) === ''

export const filesOf = (tensors: readonly TensorSpec[]): Set<string> => new Set(tensors.map(({ name }) => fileOf(name)))

/** What a program that knows nothing of other files takes for the model. */
export function mainTensors(tensors: readonly TensorSpec[]): readonly TensorSpec[] {
  const main = tensors.filter(({ name }) => fileOf(name) === MAIN)
  return main.length > 0 ? main : tensors
}
