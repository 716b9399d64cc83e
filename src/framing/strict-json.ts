import { quote, WeightSyncError } from '../errors.js'

const MAX_DEPTH = 32
const utf8 = new TextDecoder('utf-8', { fatal: true })

function endOfString(text: string, start: number): number {
  for (let end = text.indexOf('"', start + 1); ; end = text.indexOf('"', end + 1)) {
    let slashes = 0
    while (text[end - 1 - slashes] === '\\') slashes++
    if (slashes % 2 === 0) return end
  }
}

/** `text` is known to be JSON. */
function checkKeys(text: string): void {
  const open: Set<string>[] = []
  let start = 0
  let end = 0
  for (let at = 0; at < text.length; at++) {
    const character = text[at]
    if (character === '"') {
      start = at
      end = endOfString(text, at)
      at = end
    } else if (character === '{' || character === '[') {
      if (open.push(new Set()) > MAX_DEPTH) throw new Error(`it nests deeper than ${MAX_DEPTH} levels`)
    } else if (character === '}' || character === ']') {
      open.pop()
    } else if (character === ':') {
      const written = text.slice(start + 1, end)
      const key: string = written.includes('\\') ? JSON.parse(`"${written}"`) : written
      const keys = open[open.length - 1]
      if (key === '__proto__') throw new Error('it has the key "__proto__"')
      if (keys.has(key)) throw new Error(`it has the duplicate key ${quote(key)}`)
      keys.add(key)
    }
  }
}

/** JSON that every reader understands alike: valid UTF-8, no duplicate keys, and bounded depth. */
export function parseStrictJson(bytes: Uint8Array, what: string): unknown {
  try {
    const text = utf8.decode(bytes)
    const value = JSON.parse(text)
    checkKeys(text)
    return value
  } catch (cause) {
    const reason = cause instanceof SyntaxError ? 'it is not JSON' : (cause as Error).message
    throw new WeightSyncError('malformed', `${what} cannot be read: ${reason}.`, { cause })
  }
}
