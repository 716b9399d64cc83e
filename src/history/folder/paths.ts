import { createHash } from 'node:crypto'

const shortHash = (name: string): string => createHash('sha256').update(name).digest('hex').slice(0, 16)

const percent = (text: string): string => Buffer.from(text).toString('hex').toUpperCase().replace(/../g, '%$&')

/** One path segment for any name, safe on every system. Ordinary names stay as they are. */
export function escapeName(name: string): string {
  const escaped = name
    .replace(/[^A-Za-z0-9._-]/gu, percent)
    .replace(/^[.-]|\.$/g, percent)
    .replace(/^(?=(?:con|prn|aux|nul|com\d|lpt\d)(?:\.|$))./i, percent)
  return escaped.length > 120 ? `${escaped.slice(0, 100)}~${shortHash(name)}` : escaped
}

/** The hash keeps names apart where the file system ignores letter case. */
export function modelFolder(name: string): string {
  return `models/${escapeName(name)}-${shortHash(name).slice(0, 8)}`
}
