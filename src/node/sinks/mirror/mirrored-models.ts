import { readFile } from 'node:fs/promises'
import { join } from 'node:path'
import { parseJson } from '../../../checkpoints/json-text.js'
import { saveJson } from '../../../history/folder/save-json.js'

const FILE = 'mirrored.json'

/**
 * The models that this data folder has put in a mirror. One that the node no longer has was deleted, whereas a new
 * node that finds an old mirror must leave it to whoever is serving from it.
 */
export class MirroredModels {
  readonly #dir: string | undefined
  #names = new Set<string>()
  #saved: Promise<void> = Promise.resolve()

  constructor(dir: string | undefined) {
    this.#dir = dir
  }

  async load(): Promise<string[]> {
    const found = this.#dir && parseJson(await readFile(join(this.#dir, FILE), 'utf8').catch(() => ''))
    this.#names = new Set(Array.isArray(found) ? found.filter((name) => typeof name === 'string') : [])
    return [...this.#names]
  }

  /** A full disk must not stop the mirror, so a failure only leaves it to the model's next version. */
  set(name: string, isMirrored: boolean): Promise<void> {
    this.#saved = this.#saved.then(() => this.#save(name, isMirrored)).catch(() => {})
    return this.#saved
  }

  async #save(name: string, isMirrored: boolean): Promise<void> {
    if (!this.#dir || this.#names.has(name) === isMirrored) return
    const names = isMirrored ? [...this.#names, name] : [...this.#names].filter((other) => other !== name)
    await saveJson(this.#dir, FILE, names)
    this.#names = new Set(names)
  }
}
