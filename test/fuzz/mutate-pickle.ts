import type { Random } from '../../scripts/testnet/random.js'
import { span } from './mutate-bytes.js'

/** By its index here: the bytes of an opcode's operand, and those of the length that begins its operand. */
const FIXED = ['', 'Khq\x80\x82', 'M\x83', '', 'Jjr\x84', '', '', '', 'G\x95']
const SIZED = ['', 'UC\x8a\x8c', '', '', 'TXB\x8b', '', '', '', '\x8d\x8e\x96']

const text = (value: string): string => `\x8c${String.fromCharCode(value.length)}${value}`
const TEXTS = `model module state_dict step epoch meta args ds_version mp_world_size num_experts param_groups _parameters
  _modules _buffers _non_persistent_buffers_set _extra_state module.w a.weight conj storage 0 1 i4 i8 f4 f8`
const NAMES = `collections\nOrderedDict torch\nSize torch\nfloat4_e2m1fn_x2 torch\nDoubleStorage torch\nByteStorage
  torch._utils\n_rebuild_tensor_v3 torch._utils\n_rebuild_parameter torch._tensor\n_rebuild_from_type_v2
  numpy.core.multiarray\nscalar`
const NUMBERS = [0, 1, 2, 3, -1, 1000, 70_000, 2 ** 20, 2 ** 32, 2 ** 53 - 1, 2 ** 53, 0.5, 'x']

/** Whole operations, as Latin-1 text. */
export const OPERATIONS = [
  ...'N()]}tRQ201aesubo.\x81\x85\x86\x87\x88\x89\x8f\x90\x91\x92\x93\x94\x98',
  ...['\x82\x01', 'C\x04\0\0\0\x01', '\x8a\x09\0\0\0\0\0\0\0\0\x01', 'G\x7f\xf8\0\0\0\0\0\0'],
  ...TEXTS.split(/\s+/).map(text),
  ...NAMES.split(/\n? +/).map((name) => `c${name}\n`),
]

function operationsOf(pickle: Buffer): string[] {
  const source = pickle.toString('latin1')
  const operations: string[] = []
  for (let at = 0; at < source.length; at += operations.at(-1).length) {
    const [fixed, sized] = [FIXED, SIZED].map((table) => table.findIndex((opcodes) => opcodes.includes(source[at])))
    let end = at + 1 + Math.max(0, fixed)
    if (sized > 0 && end + sized <= source.length) end += sized + pickle.readUIntLE(end, Math.min(sized, 4))
    for (let lines = 'Ic'.indexOf(source[at]); lines >= 0; lines--) end = source.indexOf('\n', end) + 1 || source.length
    operations.push(source.slice(at, end))
  }
  return operations
}

/** One change to a run of whole operations. */
export function mutatePickle(pickle: Buffer, random: Random, other: Buffer): Buffer {
  const operations = operationsOf(pickle)
  const at = random.below(operations.length)
  const run = (source: string[], from: number) => source.slice(from, from + span(random, 60)).join('')
  /** A value for a value of its kind leaves the stack as it was. */
  const swap = (opcodes: string, make: () => string) => () => {
    const places = [...operations.keys()].filter((place) => opcodes.includes(operations[place][0]))
    operations[random.pick(places) ?? at] = make()
  }
  const known = (opcodes: string) => () =>
    random.pick((random.chance(0.5) ? OPERATIONS : operations).filter(([opcode]) => opcodes.includes(opcode))) ?? 'N'
  const remembered = () => `h${String.fromCharCode(span(random, 256) - 1)}`
  const longText = () => `X\0\xf0\0\0${'a'.repeat(0xf000)}`
  const donor = () => {
    const source = operationsOf(other)
    return run(source, random.below(source.length))
  }
  const repeated = () => {
    const part = run(operations, at)
    return part.repeat(span(random, random.chance(0.1) ? 100_000 / part.length : 4))
  }
  random.pick([
    swap('KMJI', () => `I${random.pick(NUMBERS)}\n`),
    swap('KMJI', () => `K${String.fromCharCode(span(random, 40) - 1)}`),
    swap('UX\x8c', () => (random.chance(0.02) ? longText() : known('UX\x8c')())),
    swap('c', known('c')),
    swap('KNh)]}X\x88\x89\x8c', remembered),
    swap('Rtsueab\x85\x86\x87', known('Rtsueab\x85\x86\x87')),
    () => operations.splice(at, span(random, 60)),
    () => operations.splice(at, random.below(2), random.pick(OPERATIONS)),
    () => operations.splice(at, random.below(2) * span(random, 60), donor()),
    () => operations.splice(at, 0, repeated()),
    // Each DUP and TUPLE2 doubles the paths to the value on top of the stack.
    () => operations.splice(at, 0, '2\x86'.repeat(span(random, 40))),
  ])()
  return Buffer.from(operations.join(''), 'latin1')
}
