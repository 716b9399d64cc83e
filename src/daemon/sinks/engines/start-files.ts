// What an engine reads only when it starts, in a form that is the same however Transformers has saved it.
import { createHash } from 'node:crypto'
import { decodeText, isRecord, parsePythonJson } from '../../../checkpoints/json-text.js'

const OLDER_TOKENIZERS = ['vocab.json', 'merges.txt', 'vocab.txt', 'tokenizer.model', 'spiece.model', 'tekken.json']
const PROCESSORS = ['preprocessor_config.json', 'video_preprocessor_config.json', 'processor_config.json']
export const START_FILES = [
  ...['config.json', 'generation_config.json', 'tokenizer.json', 'tokenizer_config.json'],
  ...['chat_template.jinja', 'chat_template.json', ...OLDER_TOKENIZERS, ...PROCESSORS],
]

/** Keys that trainers rewrite, and that do not change what a model computes. */
const INCIDENTAL =
  /^(_.*|use_cache|transformers_version|(torch_)?dtype|(bos|pad|sep|unk)_token_id|.*dropout.*|initializer_range)$/
const SAMPLING = /^(eos_token_id|temperature|top_[kp]|min_p|max_new_tokens|\w+_penalty|skip_special_tokens)$/
/** No release of Transformers writes these out as a default. */
const NEVER_DEFAULT = /(^|\.)(rope_type|quant_method)$/
const GENERATION = 'generation_config.json'

type Values = Record<string, string | undefined>

export interface StartFacts {
  /** The release of Transformers that saved them. */
  writer?: unknown
  /** By the name that messages give each. One whose files are missing is left out. */
  parts: Record<string, Values>
}

export const digestOf = (value: unknown): string =>
  createHash('sha256').update(JSON.stringify(value)).digest('hex').slice(0, 8)

/** Transformers 5 writes infinity as an object. */
const unboxed = (_: string, value: unknown): unknown => (isRecord(value) && value.__float__) || value

/** Transformers 5 has gathered `rope_theta` and `rope_scaling` in `rope_parameters`. */
function flat(record: Record<string, unknown>, prefix = ''): [string, string][] {
  return Object.entries(record).flatMap(([key, given]): [string, string][] => {
    const value = unboxed('', given)
    if (value == null || INCIDENTAL.test(key) || (key === 'rope_type' && value === 'default')) return []
    if (!isRecord(value)) return [[prefix + key, JSON.stringify(value, unboxed)]]
    if (!/^rope_(scaling|parameters)$/.test(key)) return flat(value, `${prefix}${key}.`)
    const { type, ...rest } = value
    return flat({ rope_type: type, ...rest }, prefix)
  })
}

const valuesOf = (record: Record<string, unknown>, keys = /./): Values =>
  Object.fromEntries(
    flat(record)
      .filter(([key]) => keys.test(key))
      .sort(),
  )

const listOf = (value: unknown): unknown[] => (Array.isArray(value) ? value : [])

function tokenizerOf(file: Record<string, unknown>): Values {
  const { model, added_tokens, normalizer, pre_tokenizer, post_processor } = file
  if (!isRecord(model)) return { vocabulary: digestOf(file) }
  const { vocab, merges } = model
  const tokens: unknown[] = isRecord(vocab) ? [] : listOf(vocab).map((each) => listOf(each)[0])
  if (isRecord(vocab)) for (const [token, id] of Object.entries(vocab)) tokens[Number(id)] = token
  for (const { id, content } of listOf(added_tokens).filter(isRecord)) tokens[Number(id)] = content
  return {
    vocabulary: digestOf([Object.entries(tokens), listOf(merges).map((each) => [each].flat().join(' '))]),
    rules: digestOf([normalizer, pre_tokenizer, post_processor]),
  }
}

export function startFacts(files: ReadonlyMap<string, Uint8Array>): StartFacts {
  const text = (name: string): string | undefined =>
    files.has(name) ? decodeText(files.get(name) as Uint8Array) : undefined
  const json = (name: string): Record<string, unknown> | undefined => {
    const value = files.has(name) ? parsePythonJson(text(name) as string) : undefined
    return isRecord(value) ? value : files.has(name) ? { content: digestOf(text(name)) } : undefined
  }
  const parts: StartFacts['parts'] = {}
  const [config, generation, tokenizer, settings] = START_FILES.slice(0, 4).map(json)
  const older = OLDER_TOKENIZERS.flatMap((name) => text(name) ?? [])
  const template = text('chat_template.jinja') ?? (json('chat_template.json') ?? settings)?.chat_template
  const byDefault =
    listOf(template)
      .filter(isRecord)
      .find(({ name }) => name === 'default')?.template ?? template
  if (config) parts['config.json'] = valuesOf(config)
  if (generation) parts[GENERATION] = valuesOf(generation, SAMPLING)
  if (tokenizer || older.length > 0)
    parts.tokenizer = tokenizer ? tokenizerOf(tokenizer) : { vocabulary: digestOf(older) }
  if (byDefault) parts['chat template'] = { text: digestOf(String(byDefault).replaceAll('\r\n', '\n').trim()) }
  if (settings) {
    const tokens = Object.entries(settings).map(([key, value]) => [key, isRecord(value) ? value.content : value])
    parts['tokenizer_config.json'] = valuesOf(Object.fromEntries(tokens), /^(add_)?(bos|eos)_token$|^do_lower_case$/)
  }
  for (const name of PROCESSORS) if (files.has(name)) parts[name] = valuesOf(json(name) ?? {})
  return { writer: config?.transformers_version, parts }
}

/** An engine stops at the tokens that either file names. */
function stopsOf(parts: StartFacts['parts']): string {
  const ids = ['config.json', GENERATION].flatMap((name) => JSON.parse(parts[name]?.eos_token_id ?? '[]'))
  return [...new Set(ids)].sort().join()
}

/**
 * Names what `next` has otherwise than an engine, whose facts are the first of `known` that has each part. Another
 * release of Transformers writes out other defaults, and a tokenizer's rules in other words.
 */
export function differences(next: StartFacts, known: StartFacts[]): string[] {
  const all: StartFacts['parts'] = Object.assign({}, ...known.map(({ parts }) => parts).reverse())
  const found = Object.entries(next.parts).flatMap(([part, values]) => {
    const holder = known.find(({ parts }) => parts[part]) ?? known.at(-1)
    const [held, isResaved] = [all[part] ?? {}, holder !== undefined && holder.writer !== next.writer]
    const mayLack = isResaved && part.endsWith('config.json') && part !== GENERATION
    const keys = Object.keys({ ...held, ...values }).filter((key) => {
      if (key === 'eos_token_id' || held[key] === values[key] || (key === 'rules' && isResaved)) return false
      return !mayLack || NEVER_DEFAULT.test(key) || (key in held && key in values)
    })
    return keys.length === 0 ? [] : part.endsWith('.json') ? `${part} (${keys.slice(0, 5).join(', ')})` : part
  })
  return stopsOf(all) === stopsOf({ ...all, ...next.parts }) ? found : [...found, 'eos_token_id']
}
