// What a pickle describes, as inert data. Nothing here is ever called or imported.

/** Bytes, very long text and very large integers stay as the bytes that they were stored in. */
export type PyValue = null | boolean | number | bigint | string | Uint8Array | PyName | PyObject

/** A class or a function, by its dotted name. */
export class PyName {
  constructor(readonly name: string) {}
}

/** From keys and values in turn, the entries with text or whole numbers for keys. */
function mapOf(pairs: readonly PyValue[]): Map<string, PyValue> {
  const entries = new Map<string, PyValue>()
  for (let at = 0; at < pairs.length; at += 2) {
    const key = pairs[at]
    if (typeof key === 'string' || Number.isInteger(key)) entries.set(String(key), pairs[at + 1])
  }
  return entries
}

export type PyKind = 'list' | 'tuple' | 'set' | 'dict' | 'call' | 'persistent'

/** A container, or the placeholder for what Python would get by calling `callee` with `args`. May hold itself. */
export class PyObject {
  callee?: PyValue
  args?: PyValue
  state?: PyValue
  /** Keys and values in turn. */
  pairs?: PyValue[]
  #entries?: Map<string, PyValue>
  /** Its items, taken as pairs. Any number of dicts may be made from one list, so it is the list that keeps this. */
  #listed?: Map<string, PyValue>

  constructor(
    readonly kind: PyKind,
    readonly items: PyValue[] = [],
  ) {}

  /** Of a dict or any subclass of it. Use once unpickling is done. */
  get entries(): ReadonlyMap<string, PyValue> {
    if (this.pairs) {
      this.#entries ??= mapOf(this.pairs)
      return this.#entries
    }
    // Python 2 gives an OrderedDict its entries as an argument.
    const [list] = calleeOf(this) === 'collections.OrderedDict' ? argsOf(this) : []
    if (!(list instanceof PyObject)) return NO_ENTRIES
    list.#listed ??= mapOf(list.items.flatMap((pair) => [itemsOf(pair)[0], itemsOf(pair)[1]]))
    return list.#listed
  }
}

type Maybe = PyValue | undefined

const NO_ENTRIES: ReadonlyMap<string, PyValue> = new Map()

export function nameOf(value: Maybe): string {
  return value instanceof PyName ? value.name : ''
}

export function calleeOf(value: Maybe): string {
  return value instanceof PyObject ? nameOf(value.callee) : ''
}

export function itemsOf(value: Maybe): readonly PyValue[] {
  return value instanceof PyObject ? value.items : []
}

export function argsOf(value: Maybe): readonly PyValue[] {
  return value instanceof PyObject ? itemsOf(value.args) : []
}

export function entriesOf(value: Maybe): ReadonlyMap<string, PyValue> {
  return value instanceof PyObject && (value.pairs || value.args) ? value.entries : NO_ENTRIES
}

/** An object's attributes. */
export function attributesOf(value: Maybe): ReadonlyMap<string, PyValue> {
  return value instanceof PyObject ? entriesOf(value.state) : NO_ENTRIES
}

/** Follows keys of dicts, or attributes of objects. */
export function lookUp(value: Maybe, ...keys: string[]): Maybe {
  return keys.reduce((at: Maybe, key) => entriesOf(at).get(key) ?? attributesOf(at).get(key), value)
}
