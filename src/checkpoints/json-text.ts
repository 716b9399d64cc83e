/** Text as editors and shells save it: UTF-8 or UTF-16, with or without a byte order mark. */
export function decodeText(bytes: Uint8Array): string {
  const [first, second] = bytes
  if ((first === 0xff && second === 0xfe) || (first !== 0 && second === 0)) {
    return new TextDecoder('utf-16le').decode(bytes)
  }
  if ((first === 0xfe && second === 0xff) || (first === 0 && second !== 0)) {
    return Buffer.from(bytes.subarray(0, bytes.length & ~1))
      .swap16()
      .toString('utf16le')
      .replace(/^\ufeff/, '')
  }
  return new TextDecoder().decode(bytes)
}

export function isRecord(value: unknown): value is Record<string, unknown> {
  return typeof value === 'object' && value !== null && !Array.isArray(value)
}

/** Undefined if the text is not JSON. */
export function parseJson(text: string): unknown {
  try {
    return JSON.parse(text)
  } catch {
    return undefined
  }
}

/** Python also writes NaN, Infinity and -Infinity, which are read as those words. */
export function parsePythonJson(text: string): unknown {
  const quoted = (token: string): string => (token[0] === '"' ? token : `"${token}"`)
  return parseJson(text) ?? parseJson(text.replace(/"[^"\\]*(?:\\.[^"\\]*)*"?|NaN|-?Infinity/g, quoted))
}

/**
 * The keys of a valid JSON object, or of its member `within`, in their written order and with their repeats.
 * `JSON.parse` hides repeats, and moves keys such as "0" to the front.
 */
export function keysInOrder(json: string, within?: string): string[] {
  const keys: string[] = []
  let depth = 0
  let member: string | undefined
  let start = 0
  let end = 0
  for (let at = 0; at < json.length; at++) {
    const character = json[at]
    if (character === '{') depth++
    else if (character === '}') depth--
    else if (character === '"') {
      start = at++
      while (at < json.length && json[at] !== '"') at += json[at] === '\\' ? 2 : 1
      end = at + 1
    } else if (character === ':' && depth === 1) {
      member = JSON.parse(json.slice(start, end)) as string
      if (within === undefined) keys.push(member)
    } else if (character === ':' && depth === 2 && member === within) {
      keys.push(JSON.parse(json.slice(start, end)))
    }
  }
  return keys
}

/** A JSON object whose keys stay in the given order. */
export function stringifyInOrder(entries: Iterable<readonly [string, unknown]>, indent = ''): string {
  const members = [...entries].map(([key, value]) => `${indent}${JSON.stringify(key)}:${JSON.stringify(value)}`)
  return `{${members.join(',')}}`
}
