// What `run` remembers. A setting is kept as it was typed, so that settings.json can be read and edited.

import { readFile } from 'node:fs/promises'
import { isIP } from 'node:net'
import { join, resolve } from 'node:path'
import { isDeepStrictEqual } from 'node:util'
import { decodeText, isRecord } from '../../checkpoints/json-text.js'
import { printable, quote, toWeightSyncError, WeightSyncError } from '../../errors.js'
import { saveJson } from '../../history/folder/save-json.js'
import { parseArchive } from '../../node/archive/buckets/open.js'
import { parseAddress, parseVia, splitHostPort, tcpAddress, urlOf } from '../../node/members/addresses.js'
import { checkChannel, checkNodeName } from '../../node/members/names.js'
import { parseProxy } from '../../proxy.js'
import { LOG_LEVELS } from '../log/log.js'
import { parseEngine } from '../sinks/engines/address.js'
import { parseChoice, parseCount, parseRate, parseSize, parseSwitch, parseTimeout } from './units.js'

function positive(parse: (text: string) => number): (text: string) => number {
  return (text) => {
    const value = parse(text)
    if (value > 0) return value
    throw new WeightSyncError('bad_argument', `${quote(text)} is too small. It must be more than 0.`)
  }
}

function parseText(text: string): string {
  if (text.trim() !== '') return text
  throw new WeightSyncError('bad_argument', 'It is empty.')
}

const parsePath = (text: string): string => resolve(parseText(text))

/** A multiaddr of TCP or of a WebSocket, a WebSocket's URL, or HOST:PORT. */
function parsePlace(text: string): string {
  const { host, port = 0 } = splitHostPort(text) ?? {}
  try {
    const isMistyped = /^[\d.]+$|:/.test(host ?? '') && !isIP(host ?? '')
    const address = String(parseAddress(host && !isMistyped ? tcpAddress(host, port) : text.trim()))
    if (/\/tcp\/\d+(\/p2p\/\w+)?$/.test(address) || urlOf(address)) return address
  } catch {
    // The message below says more than the parser's.
  }
  throw new WeightSyncError(
    'bad_argument',
    `${quote(text)} is not a TCP or WebSocket address, such as /ip4/10.0.0.5/tcp/7447, 10.0.0.5:7447 or wss://weights.example/mesh.`,
  )
}

function parseListen(text: string): string {
  const address = parsePlace(text.trim().replace(/(?<=^|:\/\/)localhost:/, '127.0.0.1:'))
  if (address.startsWith('/ip')) return address.replace(/\/p2p\/\w+$/, '')
  throw new WeightSyncError('bad_argument', `${quote(text)} has no IP address. Give a DNS name to --announce.`)
}

function parseHttp(text: string): { host: string; port: number } {
  const found = splitHostPort(text)
  if (found) return { host: found.host ?? '127.0.0.1', port: found.port }
  throw new WeightSyncError('bad_argument', `${quote(text)} is not a PORT or HOST:PORT, such as 9447 or 0.0.0.0:9447.`)
}

/** MODEL=PATH. A path may well hold a `=`, as in epoch=3.ckpt, so the first one ends the name. */
export function splitSeed(text: string): [model: string, path: string] | undefined {
  const at = text.indexOf('=')
  return at > 0 && text.slice(at + 1).trim() !== '' ? [text.slice(0, at), text.slice(at + 1)] : undefined
}

function parseSeeds(texts: Typed): Map<string, string> {
  const seeds = new Map<string, string>()
  for (const text of new Set([texts].flat())) {
    const [model, path] = splitSeed(text) ?? []
    if (!model || !path)
      throw new WeightSyncError('bad_argument', `${quote(text)} is not MODEL=PATH, such as policy=/srv/hub/policy.`)
    if (seeds.has(model)) throw new WeightSyncError('bad_argument', `${quote(model)} has two seeds. Give it one.`)
    seeds.set(model, resolve(path))
  }
  return seeds
}

const each =
  <T>(parse: (text: string) => T) =>
  (texts: Typed): T[] => [...new Set([texts].flat().map(parse))]

const one =
  <T>(parse: (text: string) => T) =>
  (text: Typed): T => {
    if (typeof text === 'string') return parse(text)
    throw new WeightSyncError('bad_argument', 'It takes one value, not a list.')
  }

const PARSERS = {
  listen: each(parseListen),
  /** Not a flag: the port that the node got when it was free to choose. */
  port: one((text) => parseHttp(text).port),
  announce: each(parsePlace),
  via: each((text) => parseVia(text) && text.trim()),
  proxy: one((text) => parseProxy(text, 'It').href),
  'tls-cert': one(parsePath),
  'tls-key': one(parsePath),
  archive: one(parseArchive),
  'archive-timeout': one(positive(parseTimeout)),
  ephemeral: one(parseSwitch),
  mdns: one(parseSwitch),
  model: each(parseText),
  name: one(checkNodeName),
  channel: one(checkChannel),
  'min-clients': one(parseCount),
  seed: parseSeeds,
  'max-memory': one(positive(parseSize)),
  'max-disk': one(positive(parseSize)),
  'max-frame': one(positive(parseSize)),
  'max-uploads': one(parseCount),
  'max-upload-rate': one(positive(parseRate)),
  'lock-timeout': one(positive(parseTimeout)),
  threads: one(parseCount),
  http: one(parseHttp),
  mirror: one(parsePath),
  'mirror-keep': one(positive(parseCount)),
  'on-version': one(parseText),
  reload: one(parseText),
  engine: each(parseEngine),
  readers: one(parsePath),
  'log-level': one((text) => parseChoice(text, LOG_LEVELS)),
}

type Typed = string | string[]
export type SettingName = keyof typeof PARSERS
export type TypedSettings = { [Name in SettingName]?: Typed }
export type Settings = { [Name in SettingName]?: ReturnType<(typeof PARSERS)[Name]> }

export const SETTING_NAMES = Object.keys(PARSERS) as SettingName[]

/** `origin` names where a setting came from, for the error if it is wrong. */
export function parseFrom<T>(origin: string, parse: () => T): T {
  try {
    return parse()
  } catch (error) {
    throw new WeightSyncError('bad_argument', `${origin}: ${toWeightSyncError(error).message}`)
  }
}

export function parseSettings(typed: TypedSettings, origin: (name: SettingName) => string): Settings {
  const parse = (name: SettingName): unknown => parseFrom(origin(name), () => PARSERS[name](typed[name] as Typed))
  return Object.fromEntries(
    SETTING_NAMES.filter((name) => typed[name] !== undefined).map((name) => [name, parse(name)]),
  )
}

export const settingsPath = (dir: string): string => join(dir, 'settings.json')

/** Keys that this release does not know are returned too, so that saving keeps them. */
export async function loadSettings(dir: string): Promise<TypedSettings> {
  const path = settingsPath(dir)
  const refuse = (cause: string): WeightSyncError =>
    new WeightSyncError('bad_folder', `${quote(path)} ${cause}. Correct it, or delete it and give the flags again.`)
  let found: unknown
  try {
    found = JSON.parse(decodeText(await readFile(path)).trim() || '{}')
  } catch (error) {
    if (['ENOENT', 'ENOTDIR'].includes((error as NodeJS.ErrnoException).code ?? '')) return {}
    throw error instanceof SyntaxError ? refuse(`is not JSON (${printable(error.message)})`) : error
  }
  if (!isRecord(found)) throw refuse('is not a JSON object')
  const typed = (name: string, value: unknown): unknown => {
    if (!SETTING_NAMES.includes(name as SettingName)) return value
    if ([value].flat().some((item) => typeof item === 'object')) throw refuse(`has no text for ${quote(name)}`)
    return Array.isArray(value) ? value.map(String) : String(value)
  }
  const entries = Object.entries(found).filter(([, value]) => value !== null)
  return Object.fromEntries(entries.map(([name, value]) => [name, typed(name, value)]))
}

/** Writes nothing if nothing has changed, so that a daemon can start on a full disk. */
export async function saveSettings(dir: string, typed: TypedSettings): Promise<void> {
  if (isDeepStrictEqual(await loadSettings(dir).catch(() => undefined), typed)) return
  await saveJson(dir, 'settings.json', typed)
}
