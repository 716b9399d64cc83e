// The data folders that the releases wrote. test/fixtures/format-1/make.mjs says what is in them.
import { mkdirSync, readFileSync, writeFileSync } from 'node:fs'
import { dirname, join } from 'node:path'
import { brotliDecompressSync } from 'node:zlib'
import { scratchDir } from './nodes.js'

export function released(commit) {
  const packed = readFileSync(new URL(`../fixtures/format-1/${commit}.json.br`, import.meta.url))
  const { folders, ...facts } = JSON.parse(String(brotliDecompressSync(packed)))
  /** A copy of that member's folder. */
  const folderOf = (member) => {
    const dir = scratchDir()
    for (const [path, bytes] of Object.entries<string>(folders[member])) {
      mkdirSync(dirname(join(dir, path)), { recursive: true })
      writeFileSync(join(dir, path), Buffer.from(bytes, 'base64'))
    }
    return dir
  }
  return { ...facts, commit, folderOf }
}
