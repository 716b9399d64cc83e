import type { Random } from '../../scripts/testnet/random.js'
import { span } from './mutate-bytes.js'

/** For what `JSON.stringify` cannot write. */
export const JSON_WORDS = ['1e999', '-0', '1.0', '\\ud800', '\\u0061', '\\\\', '\\"', '"__proto__":{},', '"a":1,"a":2,']

const NUMBERS = [0, 1, -1, 0.5, 2, 255, 2 ** 31, 2 ** 32, 2 ** 36, 2 ** 53 - 1, 2 ** 53, 8.64e15 + 1, 1e308, 5e-324]
const TEXTS = ['', '0', '\0', '\ud800', '\u202e', '\n', '模型', '../a', 'a/b', 'CON', '18446744073709551616']
const KEYS = ['__proto__', 'constructor', 'toString', 'toJSON', 'then', 'length']
const OTHERS = ['null', 'true', 'false', '[]', '{}', '[[]]', '[null]', '{"toString":0,"valueOf":0}']

export const jsonBytes = (value: unknown): Buffer => Buffer.from(JSON.stringify(value))

/** Each member of each array or object within a value. */
export function placesIn(value, places = []): { holder; key: string }[] {
  if (typeof value !== 'object' || value === null) return places
  for (const key of Object.keys(value)) {
    places.push({ holder: value, key })
    placesIn(value[key], places)
  }
  return places
}

function varied(value, random: Random): unknown {
  if (typeof value === 'number') return random.pick([value + 1, value - 1, value * 2, random.pick(NUMBERS)])
  if (typeof value === 'boolean') return !value
  if (Array.isArray(value)) {
    // A flood of tiny members shows what each one costs, be it only an error.
    if (random.chance(0.01)) return Array(span(random, 160_000)).fill(random.pick([{}, [], '', 0]))
    const length = span(random, Math.min(5000, 200_000 / JSON.stringify(value).length))
    return random.chance(0.3) ? value.toReversed() : Array.from({ length }, () => random.pick(value))
  }
  if (typeof value !== 'string') return random.chance(0.5) ? [value] : { ...value, [random.pick(KEYS)]: value }
  if (/^[[{].*[\]}]$/.test(value) && random.chance(0.8)) return String(mutateJson(value, random, value))
  const at = random.below(value.length)
  return random.pick([
    () => value.slice(0, at) + value.charAt(random.below(value.length)) + value.slice(at + 1),
    () => value.slice(0, at) + random.pick(TEXTS) + value.slice(at),
    () => value.slice(0, at),
    () => value.slice(at, at + 8).repeat(span(random, 10_000)),
    () => value.toLowerCase(),
  ])()
}

/** One change to a member, which leaves valid JSON. Throws unless it is given that. */
export function mutateJson(json: Buffer | string, random: Random, other: Buffer | string): Buffer {
  const root = [JSON.parse(String(json))]
  const { holder, key } = random.pick(placesIn(root))
  const set = (name: string, value: unknown) =>
    Object.defineProperty(holder, name, { value, enumerable: true, configurable: true, writable: true })
  const borrowed = () => {
    const places = placesIn([JSON.parse(String(random.chance(0.5) ? other : json))])
    const alike = places.filter((place) => place.key === key)
    return random.pick(alike.length > 0 && random.chance(0.6) ? alike : places)
  }
  const remove = () => (Array.isArray(holder) ? holder.splice(Number(key), 1) : delete holder[key])
  const vary = () => set(key, varied(holder[key], random))
  const borrow = (name?: string) => {
    const place = borrowed()
    set(name ?? place.key, place.holder[place.key])
  }
  random.pick([
    vary,
    vary,
    vary,
    remove,
    () => borrow(key),
    () => borrow(key),
    () => borrow(),
    () => set(key, random.pick([random.pick(NUMBERS), random.pick(TEXTS), JSON.parse(random.pick(OTHERS))])),
    () => set(random.pick([random.pick(KEYS), random.pick(TEXTS), `module.${key}`]), holder[key]) && remove(),
  ])()
  return jsonBytes(root[0] ?? null)
}
