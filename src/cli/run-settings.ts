// Combines what `run` is told: flags first, then variables, then what the data folder remembers.
import { createReadStream } from 'node:fs'
import { buffer } from 'node:stream/consumers'
import { decodeText, isRecord, parseJson } from '../checkpoints/json-text.js'
import { about } from '../checkpoints/refusals.js'
import { holdsTicket } from '../daemon/log/redact.js'
import {
  loadSettings,
  parseFrom,
  parseSettings,
  SETTING_NAMES,
  type SettingName,
  type Settings,
  settingsPath,
  splitSeed,
  type TypedSettings,
} from '../daemon/setup/settings.js'
import { parseSwitch, parseTimeout } from '../daemon/setup/units.js'
import { quote, WeightSyncError } from '../errors.js'
import { nearest } from '../nearest.js'
import { absolutePath } from './context.js'
import { checkVariables, variableOf } from './variables.js'

const MAX_TICKET_FILE_BYTES = 64 * 1024
const FLAG_SETTINGS = SETTING_NAMES.filter((name) => name !== 'port')
const FLAGS = [...FLAG_SETTINGS, 'no-listen', 'no-mdns', 'join', 'join-file', 'join-timeout', 'forget', 'dir', 'json']
const PATHS = ['mirror', 'readers', 'tls-cert', 'tls-key']
const LISTS = ['listen', 'announce', 'via', 'model', 'seed', 'engine', 'forget']

/** As commander names them. */
export type RunFlags = Record<string, string | string[] | boolean | undefined>

export interface RunSettings {
  settings: Settings
  typed: TypedSettings
  /** The settings that came from the folder. */
  remembered: TypedSettings
  join?: string
  joinTimeout?: number
  json: boolean
  warnings: string[]
}

const usage = (message: string): WeightSyncError => new WeightSyncError('bad_argument', message)
const misplaced = (variable: string): Error => usage(`${variable} holds a ticket, which belongs in WEIGHTSYNC_JOIN.`)

function switchedOn(flag: string): boolean {
  const text = process.env[variableOf(flag)]
  return Boolean(text) && parseFrom(variableOf(flag), () => parseSwitch(text as string))
}

/** An empty variable counts as unset, because templates leave them so. */
function given(flags: RunFlags, name: string): { value: string | string[]; origin: string } | undefined {
  const flag = flags[name.replace(/-(.)/g, (_, letter: string) => letter.toUpperCase())]
  const off = name === 'listen' ? [] : 'false'
  if (flag !== undefined) return { value: flag === false ? off : flag === true ? 'true' : flag, origin: `--${name}` }
  if (FLAGS.includes(`no-${name}`) && switchedOn(`no-${name}`)) return { value: off, origin: variableOf(`no-${name}`) }
  const origin = variableOf(name)
  const text = process.env[origin]?.trim()
  if (!text) return undefined
  if (holdsTicket(text)) throw misplaced(origin)
  const items = text.split(',').map((item) => item.trim())
  return { value: LISTS.includes(name) ? items.filter(Boolean) : text, origin }
}

/** Takes a ticket as it gets pasted or saved: among comments, in quotes, wrapped, or as `invite --json` printed it. */
function tidyTicket(text: string, origin: string): string {
  const json = parseJson(text)
  if (isRecord(json) && typeof json.ticket === 'string') return json.ticket
  const ticket = text
    .replace(/^\s*#.*$/gm, '')
    .replace(/^\s*(export\s+)?WEIGHTSYNC_JOIN=/, '')
    .replace(/[\s\p{Cf}\p{Cc}"'`‘’“”]/gu, '')
  if (ticket !== '') return ticket
  throw usage(`The ticket in ${origin} is empty. Make one with "weightsync invite" on the mesh's owner.`)
}

export async function readJoin(flags: RunFlags): Promise<string | undefined> {
  const byFlag = flags.join !== undefined || flags.joinFile !== undefined
  const ticket = byFlag ? flags.join : process.env.WEIGHTSYNC_JOIN
  const file = given(flags, 'join-file')
  if (ticket !== undefined && (byFlag || !file || ticket !== '')) {
    if (!byFlag && file) throw usage('Set WEIGHTSYNC_JOIN or WEIGHTSYNC_JOIN_FILE, not both.')
    return tidyTicket(String(ticket), byFlag ? '--join' : 'WEIGHTSYNC_JOIN')
  }
  if (!file) return undefined
  const path = absolutePath(String(file.value))
  const bytes = await about(path, () => buffer(createReadStream(path, { end: MAX_TICKET_FILE_BYTES })))
  if (bytes.length > MAX_TICKET_FILE_BYTES) throw usage(`${quote(path)} is too large to be a ticket.`)
  return tidyTicket(decodeText(bytes), quote(path))
}

function didYouMean(name: string): string {
  const meant = nearest(name, SETTING_NAMES)
  return meant ? `Did you mean ${meant}?` : `The settings are ${SETTING_NAMES.join(', ')}.`
}

async function recall(dir: string, forget: string[]): Promise<TypedSettings> {
  const names = forget.flatMap((text) => text.split(',')).map((name) => name.replace(/^--/, ''))
  if (names.includes('all')) return {}
  const saved = await loadSettings(dir)
  for (const name of names) {
    const known = SETTING_NAMES.includes(name as SettingName) || Object.hasOwn(saved, name)
    if (!known) throw usage(`--forget: there is no setting ${quote(name)}. ${didYouMean(name)}`)
    delete saved[name as SettingName]
  }
  return saved
}

/** They are remembered, and the next start may be in another folder. */
function withAbsolutePaths(name: SettingName, value: string | string[]): string | string[] {
  const isPath = PATHS.includes(name) || (name === 'archive' && !value.includes(':/'))
  if (name !== 'seed') return isPath && value !== '' ? absolutePath(String(value)) : value
  return [value].flat().map((text) => {
    const [model, path] = splitSeed(text) ?? []
    return path ? `${model}=${absolutePath(path)}` : text
  })
}

export async function resolveRunSettings(dir: string, flags: RunFlags): Promise<RunSettings> {
  if (holdsTicket(process.env.WEIGHTSYNC_DIR ?? '')) throw misplaced('WEIGHTSYNC_DIR')
  const warnings = checkVariables(FLAGS).map((name) => `The variable ${quote(name)} is not a setting, and is ignored.`)
  const remembered = await recall(dir, [given(flags, 'forget')?.value ?? []].flat())
  const typed = { ...remembered }
  const origins = new Map<SettingName, string>()
  for (const name of FLAG_SETTINGS) {
    const { value, origin } = given(flags, name) ?? {}
    if (value === undefined || origin === undefined) continue
    typed[name] = withAbsolutePaths(name, value)
    origins.set(name, origin)
    delete remembered[name]
  }
  for (const name of Object.keys(remembered).filter((key) => !SETTING_NAMES.includes(key as SettingName))) {
    warnings.push(`${quote(name)} in ${quote(settingsPath(dir))} is not a setting, and is ignored. ${didYouMean(name)}`)
    delete remembered[name as SettingName]
  }
  const timeout = given(flags, 'join-timeout')
  return {
    settings: parseSettings(typed, (name) => origins.get(name) ?? `${name} in ${quote(settingsPath(dir))}`),
    typed,
    remembered,
    join: await readJoin(flags),
    joinTimeout: timeout && parseFrom(timeout.origin, () => parseTimeout(String(timeout.value))),
    json: flags.json === true || switchedOn('json'),
    warnings,
  }
}
