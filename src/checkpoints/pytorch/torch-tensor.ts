// Reads the placeholders that stand for PyTorch's tensors.
import { quote } from '../../errors.js'
import type { DType } from '../../weights/tensors/dtypes.js'
import { MAX_DIMENSIONS } from '../../weights/tensors/layout.js'
import { argsOf, calleeOf, entriesOf, itemsOf, nameOf, PyObject, type PyValue } from './python-values.js'

/** PyTorch's name, ours if we have one, the bytes of an element, and the storage class if it has its own. */
const TORCH_DTYPES: [name: string, dtype: DType | undefined, bytes: number, storage?: string][] = [
  ['float64', 'F64', 8, 'DoubleStorage'],
  ['float32', 'F32', 4, 'FloatStorage'],
  ['float16', 'F16', 2, 'HalfStorage'],
  ['bfloat16', 'BF16', 2, 'BFloat16Storage'],
  ['int64', 'I64', 8, 'LongStorage'],
  ['int32', 'I32', 4, 'IntStorage'],
  ['int16', 'I16', 2, 'ShortStorage'],
  ['int8', 'I8', 1, 'CharStorage'],
  ['uint8', 'U8', 1, 'ByteStorage'],
  ['bool', 'BOOL', 1, 'BoolStorage'],
  ['complex64', 'C64', 8, 'ComplexFloatStorage'],
  ['complex128', undefined, 16, 'ComplexDoubleStorage'],
  ['qint32', undefined, 4, 'QInt32Storage'],
  ['uint16', 'U16', 2],
  ['uint32', 'U32', 4],
  ['uint64', 'U64', 8],
  ['float8_e5m2', 'F8_E5M2', 1],
  ['float8_e4m3fn', 'F8_E4M3', 1],
  ['float8_e5m2fnuz', 'F8_E5M2FNUZ', 1],
  ['float8_e4m3fnuz', 'F8_E4M3FNUZ', 1],
  ['float8_e8m0fnu', 'F8_E8M0', 1],
  ['float4_e2m1fn_x2', 'F4', 1],
]

/** Offset and strides count elements of `elementBytes`. */
export interface TensorView {
  readonly storageKey: string
  readonly dtype: DType
  readonly elementBytes: number
  readonly offset: number
  readonly shape: readonly number[]
  readonly strides: readonly number[]
}

/** `fault` completes a sentence that begins with the tensor's name. */
export type TorchTensor = TensorView | { readonly fault: string }

/** Stands for a tensor that is described outside the pickle. */
export class KnownTensor extends PyObject {
  constructor(readonly tensor: TorchTensor) {
    super('persistent')
  }
}

interface StorageId {
  key: string
  typeName: string
  elementBytes: number
  count: number
  /** Early versions of PyTorch could save a view of another storage. */
  offset: number
}

const BROKEN = { fault: 'has a broken description; copy or save the file again' }
const SLICE = {
  fault:
    'is a distributed or wrapped tensor, of which this file may hold only a slice; ' +
    'save a full state dict of plain tensors (get_model_state_dict with full_state_dict=True)',
}
const OTHER_KINDS = new Map([
  ['_rebuild_sparse_tensor', { fault: 'is sparse; save it after .to_dense()' }],
  ['_rebuild_qtensor', { fault: 'is quantized; save it after .dequantize()' }],
  ['_rebuild_meta_tensor_no_storage', { fault: 'is on the meta device and has no values; save a loaded model' }],
  ['_rebuild_wrapper_subclass', SLICE],
  ['ShardedTensor', SLICE],
  ['DTensor', SLICE],
  ['UninitializedParameter', { fault: 'is not initialized; run the model once before saving it' }],
])
/** Each has the tensor as its first argument. */
const WRAPPERS = /^(_rebuild_parameter(_with_state)?|Parameter|_rebuild_device_tensor_from_cpu_tensor)$/

export const isCount = (value: unknown): value is number => Number.isSafeInteger(value) && (value as number) >= 0
const lastPart = (name: string): string => name.slice(name.lastIndexOf('.') + 1)

export function parseStorageId(id: PyValue | undefined): StorageId | undefined {
  const [tag, type, key, , count, view] = itemsOf(id)
  const offset = itemsOf(view)[1] ?? 0
  if (tag !== 'storage' || typeof key !== 'string' || !isCount(count) || !isCount(offset)) return undefined
  const storage = lastPart(nameOf(type))
  const [typeName, , elementBytes] = TORCH_DTYPES.find((row) => row[3] === storage) ?? [storage, undefined, 1]
  return { key, typeName, elementBytes, count, offset }
}

export function countsOf(value: PyValue | undefined): number[] | undefined {
  const items = itemsOf(calleeOf(value) === 'torch.Size' ? argsOf(value)[0] : value)
  return value instanceof PyObject && items.length <= MAX_DIMENSIONS && items.every(isCount) ? [...items] : undefined
}

/** Takes `float32` or `torch.float32`. */
export function dtypeNamed(name: string): Pick<TensorView, 'dtype' | 'elementBytes'> | { fault: string } {
  const typeName = lastPart(name)
  const [, dtype, elementBytes] = TORCH_DTYPES.find(([name]) => name === typeName) ?? []
  if (dtype && elementBytes) return { dtype, elementBytes }
  return { fault: `is ${quote(typeName)}, which safetensors has no dtype for; convert it` }
}

function viewOf(args: readonly PyValue[], hasDtype: boolean): TorchTensor {
  const id = parseStorageId(itemsOf(args[0])[0])
  const [offset, shape, strides] = [args[1], countsOf(args[2]), countsOf(args[3])]
  if (!id || !isCount(offset) || !shape || shape.length !== strides?.length) return BROKEN
  const type = dtypeNamed(hasDtype ? nameOf(args[6]) : id.typeName)
  if ('fault' in type) return type
  const { dtype, elementBytes } = type
  const flags = entriesOf(args[hasDtype ? 7 : 6])
  if (flags.get('conj') || flags.get('neg')) {
    return { fault: 'is a lazy view; save it after .resolve_conj().resolve_neg()' }
  }
  return { storageKey: id.key, dtype, elementBytes, offset: id.offset + offset, shape, strides }
}

/** Undefined for what is no tensor at all. */
export function tensorOf(value: PyValue | undefined): TorchTensor | undefined {
  if (value instanceof KnownTensor) return value.tensor
  let [callee, args] = [calleeOf(value), argsOf(value)]
  for (let wrappers = 0; wrappers < 8; wrappers++) {
    const name = callee.startsWith('torch.') ? lastPart(callee) : ''
    if (/^_rebuild_tensor(_v[23])?$/.test(name)) return viewOf(args, name.endsWith('3'))
    if (WRAPPERS.test(name)) [callee, args] = [calleeOf(args[0]), argsOf(args[0])]
    else if (name.startsWith('_rebuild_from_type')) [callee, args] = [nameOf(args[0]), itemsOf(args[2])]
    else if (OTHER_KINDS.has(name)) return OTHER_KINDS.get(name)
    else if (wrappers === 0 && !/^_rebuild|Tensor$/.test(name)) return undefined
    else return { fault: `is made by ${quote(callee)}, not a plain tensor; save it as one` }
  }
  return BROKEN
}
