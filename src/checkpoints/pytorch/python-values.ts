// What a pickle describes, as inert data. Nothing here is ever called or imported.

/** Bytes, very long text and very large integers stay as the bytes that they were stored in. */
export type PyValue = null | boolean | number | bigint | string | Uint8Array | PyName | PyObject

/** A class or a function, by its dotted name. */
export class PyName {
  constructor(readonly name: string) {}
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

  constructor(
    readonly kind: PyKind,
    readonly items: PyValue[] = [],
  ) {}

  /** Of a dict or any subclass of it, the entries with text or whole numbers for keys. Use once unpickling is done. */
  get entries(): Map<string, PyValue> {
    if (this.#entries) return this.#entries
    // Python 2 gives an OrderedDict its entries as an argument.
    const given = calleeOf(this) === 'collections.OrderedDict' ? itemsOf(argsOf(this)[0]) : []
    const pairs = this.pairs ?? given.flatMap((pair) => [itemsOf(pair)[0], itemsOf(pair)[1]])
    this.#entries = new Map()
    for (let at = 0; at < pairs.length; at += 2) {
      const key = pairs[at]
      if (typeof key === 'string' || Number.isInteger(key)) this.#entries.set(String(key), pairs[at + 1])
    }
    return this.#entries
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
