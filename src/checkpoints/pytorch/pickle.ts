// Pickle protocols 2 to 5, read without running anything: a call becomes a placeholder that records it.
import type { WeightSyncError } from '../../errors.js'
import { cutShort, damaged, refusal } from '../refusals.js'
import { type PyKind, PyName, PyObject, type PyValue } from './python-values.js'

export const MAX_PICKLE_BYTES = 256 * 1024 * 1024
const MAX_DEPTH = 1000
/** A tensor takes about 10 objects and 30 operations, and a shard in a distributed checkpoint 17 and 50. */
const MAX_OBJECTS = 12_000_000
/** A small pickle gets so many, and a larger one as many as real ones of its size can have. */
const FREE_OBJECTS = 4_000_000
const BYTES_PER_OBJECT = 4
const OPERATIONS_PER_OBJECT = 4
const MAX_TEXT_BYTES = 65_536

export interface Unpickled {
  value: PyValue
  /** The offset after its last byte. */
  end: number
  /** Each reference to something stored outside the pickle. */
  persistentIds: PyValue[]
  /** How many objects it made. */
  objects: number
}

export function overLimit(what: string): WeightSyncError {
  return refusal(`its pickle is over the limit of ${what}; save only the model's state_dict().`, 'too_large')
}

const objectsAllowed = (bytes: number): number =>
  Math.min(MAX_OBJECTS, Math.max(FREE_OBJECTS, Math.floor(bytes / BYTES_PER_OBJECT)))

/** For several pickles that are held together. */
export function checkObjects(objects: number, bytes: number): void {
  if (objects > objectsAllowed(bytes)) throw overLimit(`${objectsAllowed(bytes)} objects`)
}

/**
 * A pickle memoizes nearly every object, and fetches few again. This tells which it may fetch, by taking every byte
 * that looks like a LONG_BINGET for one.
 */
function fetchedIn(bytes: Buffer, start: number): (index: number) => boolean {
  const bits = new Uint8Array(Math.min(bytes.length, 2 * MAX_OBJECTS))
  for (let at = bytes.indexOf(0x6a, start); at >= 0 && at + 5 <= bytes.length; at = bytes.indexOf(0x6a, at + 1)) {
    const index = bytes.readUInt32LE(at + 1)
    if (index < bits.length) bits[index] = 1
  }
  return (index) => index < 256 || bits[index] !== 0
}

function integerOf(bytes: Buffer): PyValue {
  if (bytes.length > 16) return bytes
  const unsigned = bytes.reduceRight((value, byte) => (value << 8n) | BigInt(byte), 0n)
  const value = BigInt.asIntN(bytes.length * 8, unsigned)
  return Number.isSafeInteger(Number(value)) ? Number(value) : value
}

class Unpickler {
  readonly #bytes: Buffer
  readonly #memo = new Map<number, PyValue>()
  readonly #isFetched: (index: number) => boolean
  readonly #maxObjects: number
  readonly #persistentIds: PyValue[] = []
  /** The stacks that lie under each open mark. */
  readonly #marks: PyValue[][] = []
  #stack: PyValue[] = []
  #at: number
  #objects = 0
  #memoized = 0

  constructor(bytes: Buffer, start: number) {
    this.#bytes = bytes
    this.#at = start
    this.#isFetched = fetchedIn(bytes, start)
    this.#maxObjects = objectsAllowed(bytes.length)
  }

  run(): Unpickled {
    const maxOperations = OPERATIONS_PER_OBJECT * this.#maxObjects
    for (let operations = 0; operations < maxOperations; operations++) {
      const opcode = String.fromCharCode(this.#uint(1))
      if (opcode === '.')
        return { value: this.#pop(), end: this.#at, persistentIds: this.#persistentIds, objects: this.#objects }
      // The operand is made first, since making it may change which stack is current.
      const value = this.#literal(opcode)
      const made = value === undefined ? this.#construct(opcode) : value
      if (made === undefined) this.#modify(opcode)
      else this.#stack.push(made)
    }
    throw overLimit(`${maxOperations} operations`)
  }

  #literal(opcode: string): PyValue | undefined {
    switch (opcode) {
      case 'N': // NONE
        return null
      case '\x88': // NEWTRUE
      case '\x89': // NEWFALSE
        return opcode === '\x88'
      case 'K': // BININT1
        return this.#uint(1)
      case 'M': // BININT2
        return this.#uint(2)
      case 'J': // BININT
        return this.#uint(4) | 0
      case 'I': // INT, which Python 2 writes past 32 bits
        return Number(this.#line())
      case '\x8a': // LONG1
        return integerOf(this.#sized(1))
      case '\x8b': // LONG4
        return integerOf(this.#sized(4))
      case 'G': // BINFLOAT
        return this.#bytes.readDoubleBE(this.#advance(8))
      case 'U': // SHORT_BINSTRING
      case '\x8c': // SHORT_BINUNICODE
        return this.#text(1)
      case 'T': // BINSTRING
      case 'X': // BINUNICODE
        return this.#text(4)
      case '\x8d': // BINUNICODE8
        return this.#text(8)
      case 'C': // SHORT_BINBYTES
        return this.#sized(1)
      case 'B': // BINBYTES
        return this.#sized(4)
      case '\x8e': // BINBYTES8
      case '\x96': // BYTEARRAY8
        return this.#sized(8)
      case 'h': // BINGET
      case 'j': // LONG_BINGET
        return this.#present(this.#memo.get(this.#uint(opcode === 'h' ? 1 : 4)))
      default:
        return undefined
    }
  }

  #construct(opcode: string): PyValue | undefined {
    switch (opcode) {
      case ')': // EMPTY_TUPLE
        return this.#object('tuple')
      case ']': // EMPTY_LIST
        return this.#object('list')
      case '}': // EMPTY_DICT
        return this.#object('dict')
      case '\x8f': // EMPTY_SET
        return this.#object('set')
      case 't': // TUPLE
        return this.#object('tuple', this.#popMark().slice())
      case '\x91': // FROZENSET
        return this.#object('set', this.#popMark())
      case '\x85': // TUPLE1
      case '\x86': // TUPLE2
      case '\x87': // TUPLE3
        return this.#object('tuple', this.#popMany(opcode.charCodeAt(0) - 0x84))
      case 'c': // GLOBAL
        return this.#name(this.#line(), this.#line())
      case '\x93': // STACK_GLOBAL
        return this.#name(...this.#popMany(2))
      case '\x82': // EXT1
      case '\x83': // EXT2
      case '\x84': // EXT4
        return this.#name('copyreg', `extension ${this.#uint(2 ** (opcode.charCodeAt(0) - 0x82))}`)
      case 'R': // REDUCE
      case '\x81': // NEWOBJ
        return this.#call(this.#popMany(2))
      case '\x92': // NEWOBJ_EX
        return this.#call(this.#popMany(3))
      case 'o': // OBJ
        return this.#call(this.#popMark().slice(0, 1))
      case 'Q': // BINPERSID
        this.#persistentIds.push(this.#top())
        return this.#object('persistent', this.#popMany(1))
      case '2': // DUP
        return this.#top()
      default:
        return undefined
    }
  }

  #modify(opcode: string): unknown {
    switch (opcode) {
      case '\x80': // PROTO
        return this.#uint(1)
      case '\x95': // FRAME
        return this.#advance(8)
      case '\x98': // READONLY_BUFFER
        return undefined
      case '(': // MARK
        if (this.#marks.push(this.#stack) > MAX_DEPTH) throw overLimit(`${MAX_DEPTH} levels`)
        this.#stack = []
        return undefined
      case '0': // POP
        return this.#stack.length > 0 ? this.#pop() : this.#popMark()
      case '1': // POP_MARK
        return this.#popMark()
      case 'q': // BINPUT
      case 'r': // LONG_BINPUT
        return this.#memoize(this.#uint(opcode === 'q' ? 1 : 4))
      case '\x94': // MEMOIZE
        return this.#memoize(this.#memoized)
      case 'a': // APPEND
        return this.#extend('items', this.#popMany(1))
      case 'e': // APPENDS
      case '\x90': // ADDITEMS
        return this.#extend('items', this.#popMark())
      case 's': // SETITEM
        return this.#extend('pairs', this.#popMany(2))
      case 'u': // SETITEMS
        return this.#extend('pairs', this.#popMark())
      case 'b': {
        // BUILD
        const state = this.#pop()
        this.#target().state = state
        return undefined
      }
      default:
        throw damaged(`its pickle has the unknown opcode 0x${opcode.charCodeAt(0).toString(16)}`)
    }
  }

  #memoize(index: number): void {
    const value = this.#top()
    this.#memoized = Math.max(this.#memoized, index + 1)
    if (!this.#isFetched(index)) return
    if (this.#memo.set(index, value).size > this.#maxObjects) throw overLimit(`${this.#maxObjects} objects`)
  }

  #advance(length: number): number {
    if (length > this.#bytes.length - this.#at) throw cutShort('its pickle has no end')
    this.#at += length
    return this.#at - length
  }

  #uint(width: number): number {
    const at = this.#advance(width)
    return width === 8 ? Number(this.#bytes.readBigUInt64LE(at)) : this.#bytes.readUIntLE(at, width)
  }

  #sized(width: number): Buffer {
    this.#count()
    return this.#bytes.subarray(this.#advance(this.#uint(width)), this.#at)
  }

  #text(width: number): PyValue {
    const bytes = this.#sized(width)
    return bytes.length > MAX_TEXT_BYTES ? bytes : bytes.toString()
  }

  #line(): string {
    const end = this.#bytes.indexOf('\n', this.#at)
    const start = this.#advance(end < 0 ? Number.POSITIVE_INFINITY : end + 1 - this.#at)
    return this.#bytes.toString('utf8', start, Math.min(end, start + MAX_TEXT_BYTES))
  }

  #present(value: PyValue | undefined): PyValue {
    if (value === undefined) throw damaged(`its pickle uses a value that is not there, at byte ${this.#at}`)
    return value
  }

  #top(): PyValue {
    return this.#present(this.#stack.at(-1))
  }

  #pop(): PyValue {
    return this.#present(this.#stack.pop())
  }

  #popMany(count: number): PyValue[] {
    this.#present(this.#stack.at(-count))
    return this.#stack.splice(-count)
  }

  #popMark(): PyValue[] {
    const items = this.#stack
    const under = this.#marks.pop()
    if (!under) throw damaged(`its pickle closes a mark that is not open, at byte ${this.#at}`)
    this.#stack = under
    return items
  }

  #target(): PyObject {
    const top = this.#top()
    if (top instanceof PyObject) return top
    throw damaged(`its pickle adds to a value that holds nothing, at byte ${this.#at}`)
  }

  #extend(member: 'items' | 'pairs', values: PyValue[]): void {
    const target = this.#target()
    if (member === 'pairs' && values.length % 2 > 0) throw damaged('its pickle has a key without a value')
    // A copy has no room to spare, which a million small dicts would otherwise each have.
    if (member === 'pairs' && !target.pairs) target.pairs = values.slice()
    else for (const value of values) target[member]?.push(value)
  }

  #count(): void {
    if (++this.#objects > this.#maxObjects) throw overLimit(`${this.#maxObjects} objects`)
  }

  #object(kind: PyKind, items?: PyValue[]): PyObject {
    this.#count()
    return new PyObject(kind, items)
  }

  #name(...parts: PyValue[]): PyName {
    if (!parts.every((part) => typeof part === 'string')) throw damaged('its pickle names a class with no text')
    this.#count()
    return new PyName(parts.map((part) => part.slice(0, 100)).join('.'))
  }

  #call([callee, args]: PyValue[]): PyObject {
    return Object.assign(this.#object('call'), { callee, args })
  }
}

/** Throws `truncated` if the bytes end before the pickle does. The result may hold views of them. */
export function unpickle(bytes: Buffer, start = 0): Unpickled {
  return new Unpickler(bytes, start).run()
}
