import { quote } from '../../errors.js'
import { elementCount } from '../../weights/tensors/layout.js'
import { type Contents, parseStep, type ReadRange, type StoredTensor } from '../checkpoint.js'
import type { FileBytes, InputFile } from '../input-file.js'
import { damaged, unsupported } from '../refusals.js'
import { openLegacyContainer, openZipContainer } from './containers.js'
import { checkWhole, isDeepSpeed } from './deepspeed.js'
import { findWeights } from './find-weights.js'
import { argsOf, calleeOf, lookUp, type PyValue } from './python-values.js'
import { ReadCost } from './read-cost.js'
import type { Storage, TorchFile } from './storage.js'
import { spanOf, viewReader } from './strided-view.js'
import { type TensorView, type TorchTensor, tensorOf } from './torch-tensor.js'

const STEP_KEYS = ['global_steps', 'global_step', 'step', 'iteration', 'iter_num', 'iter']

/** PyTorch counts pairs of 4-bit floats, and safetensors single ones. */
export function storedShape({ dtype, shape }: Pick<TensorView, 'dtype' | 'shape'>): readonly number[] {
  return dtype === 'F4' ? [...shape.slice(0, -1), (shape.at(-1) ?? 1) * 2] : shape
}

function store(name: string, view: TensorView, torch: TorchFile, file: FileBytes, bandBytes?: number): StoredTensor {
  const storage = torch.storage(view.storageKey)
  if (!storage) throw damaged(`the storage of tensor ${quote(name)} is missing`)
  if (spanOf(view) > 0 && (view.offset + spanOf(view)) * view.elementBytes > storage.bytes) {
    throw damaged(`tensor ${quote(name)} reaches outside its storage`)
  }
  return { name, dtype: view.dtype, shape: storedShape(view), read: viewReader(view, storage, file.set, bandBytes) }
}

/** The one tensor of a file, which is not empty. If it is strided, it is gathered `bandBytes` at a time. */
export function readLoneView(
  name: string,
  view: TensorView,
  torch: TorchFile,
  file: FileBytes,
  bandBytes: number,
): ReadRange {
  const { read } = store(name, view, torch, file, bandBytes)
  new ReadCost(file.size).add(view, torch.storage(view.storageKey) as Storage)
  return read
}

/** Tensors are tied when they are the very same view of one storage. */
function storeAll(found: [string, TorchTensor][], torch: TorchFile, file: InputFile): StoredTensor[] {
  const owners = new Map<string, string>()
  /** A key may be very long, and is not copied into the identity of each view. */
  const storageNumbers = new Map<string, number>()
  const cost = new ReadCost(file.size)
  return found.map(([name, view]) => {
    if ('fault' in view) throw unsupported(`tensor ${quote(name)} ${view.fault}.`)
    const tensor = store(name, view, torch, file)
    const { storageKey, dtype, offset, shape } = view
    if (shape.includes(0)) return tensor
    const strides = view.strides.filter((_, axis) => shape[axis] > 1)
    if (!storageNumbers.has(storageKey)) storageNumbers.set(storageKey, storageNumbers.size)
    const identity = JSON.stringify([storageNumbers.get(storageKey), dtype, offset, shape, strides])
    const tiedTo = owners.get(identity)
    if (tiedTo !== undefined) return { ...tensor, tiedTo }
    owners.set(identity, name)
    cost.add(view, torch.storage(storageKey) as Storage)
    return tensor
  })
}

/** `type` is as NumPy spells it: "i8" for 8 bytes of signed integer. */
function decodeScalar(type: PyValue | undefined, bytes: Buffer): number | bigint | undefined {
  if (bytes.length === 8 && (type === 'i8' || type === 'u8')) return bytes.readBigInt64LE()
  if (bytes.length === 4 && (type === 'i4' || type === 'u4')) return bytes.readInt32LE()
  if (bytes.length === 8 && type === 'f8') return bytes.readDoubleLE()
  return bytes.length === 4 && type === 'f4' ? bytes.readFloatLE() : undefined
}

/** A counter may be a Python number, a NumPy scalar or a tensor of one element. */
export async function counterOf(
  value: PyValue | undefined,
  torch: TorchFile,
  file: FileBytes,
): Promise<string | undefined> {
  let number = value
  const view = tensorOf(value)
  if (view && !('fault' in view) && elementCount(view.shape) === 1) {
    const bytes = await store('counter', view, torch, file).read(0, view.elementBytes)
    number = decodeScalar(`${view.dtype[0].toLowerCase()}${view.elementBytes}`, Buffer.from(bytes))
  } else if (/^numpy\..*\.scalar$/.test(calleeOf(value))) {
    const [dtype, data] = argsOf(value)
    // Protocol 2 has no bytes type, and writes a call that encodes Latin-1 text.
    const text = argsOf(data)[0]
    const bytes = typeof text === 'string' ? Buffer.from(text, 'latin1') : data
    number = Buffer.isBuffer(bytes) ? decodeScalar(argsOf(dtype)[0], bytes) : undefined
  }
  return (typeof number === 'number' || typeof number === 'bigint') && number >= 0 ? String(number) : undefined
}

/** The step and the epoch, from the counters that have their usual names. */
export async function progressOf(
  counter: (name: string) => Promise<string | undefined>,
): Promise<Pick<Contents, 'step' | 'metadata'>> {
  let step: bigint | undefined
  for (const name of STEP_KEYS) step ??= parseStep(await counter(name))
  const epoch = await counter('epoch')
  return { step, metadata: epoch === undefined ? {} : { epoch } }
}

export async function readPyTorch(file: InputFile, kind: 'zip' | 'pickle', key?: string): Promise<Contents> {
  const torch = await (kind === 'zip' ? openZipContainer(file) : openLegacyContainer(file))
  const { root, notes } = torch
  checkWhole(root, file.path)
  const tensors = storeAll(findWeights(root, file.size, key, notes), torch, file)
  const progress = await progressOf((name) => counterOf(lookUp(root, name) ?? lookUp(root, 'meta', name), torch, file))
  return { format: isDeepSpeed(root) ? 'deepspeed' : torch.format, tensors, ...progress, notes }
}
