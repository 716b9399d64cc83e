// Paths are from the repository's root, because the long form runs a compiled copy of this folder.
import { readdirSync, readFileSync, statSync } from 'node:fs'

const ROOT = 'test/fixtures'

/** The contents of the fixtures whose paths match, in a fixed order. */
export function fixtures(pattern: RegExp): Buffer[] {
  return readdirSync(ROOT, { recursive: true, encoding: 'utf8' })
    .map((name) => `${ROOT}/${name.replaceAll('\\', '/')}`)
    .filter((path) => pattern.test(path) && statSync(path).isFile())
    .sort()
    .map((path) => readFileSync(path))
}

/** The values in files of the data folder, each line of which is a checksum and JSON. */
export function storedValues(pattern: RegExp) {
  const lines = fixtures(pattern).flatMap((bytes) => [...new Set(String(bytes).trim().split('\n'))])
  return lines.map((line) => JSON.parse(line.slice(line.indexOf(' '))))
}
