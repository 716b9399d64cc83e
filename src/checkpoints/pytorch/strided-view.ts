// Reads any view of a storage in row-major order, in bounded memory.
import { elementCount } from '../../weights/tensors/layout.js'
import type { ReadRange } from '../checkpoint.js'
import { type FileSet, READ_AHEAD_BYTES } from '../input-file.js'
import type { Storage } from './storage.js'
import type { TensorView } from './torch-tensor.js'

/** The output that is gathered at once. A transposed matrix costs one pass over its storage for each band. */
const BAND_BYTES = 32 * 1024 * 1024

type Units = Uint8Array | Uint16Array | Uint32Array

/** `from` and `to` are its strides in the storage and in the output. */
interface Axis {
  size: number
  from: number
  to: number
}

/** From the view's first element to its last, in elements. */
export function spanOf({ shape, strides }: TensorView): number {
  return shape.includes(0) ? 0 : shape.reduce((span, size, axis) => span + (size - 1) * strides[axis], 1)
}

/** Without axes of size 1, whose strides mean nothing. */
function axesOf(shape: readonly number[], strides: readonly number[]): Axis[] {
  return shape
    .map((size, axis) => ({ size, from: strides[axis], to: elementCount(shape.slice(axis + 1)) }))
    .filter(({ size }) => size > 1)
}

function unitsOf(bytes: Uint8Array, unit: number): Units {
  const { buffer, byteOffset, length } = bytes.byteOffset % unit === 0 ? bytes : new Uint8Array(bytes)
  if (unit === 1) return bytes
  return unit === 2 ? new Uint16Array(buffer, byteOffset, length / 2) : new Uint32Array(buffer, byteOffset, length / 4)
}

function copyBox(axes: Axis[], depth: number, source: Units, start: number, target: Units, place: number): void {
  const { size, from, to } = axes[depth]
  if (depth === axes.length - 1) for (let i = 0; i < size; i++) target[place + i * to] = source[start + i * from]
  else for (let i = 0; i < size; i++) copyBox(axes, depth + 1, source, start + i * from, target, place + i * to)
}

const reachOf = ({ size, from }: Axis): number => (size - 1) * from
const spanOfBox = (axes: Axis[]): number => axes.reduce((sum, axis) => sum + reachOf(axis), 1)

/** The widest axis of the box, unless its bytes lie close enough together to be read at once. */
function axisToHalve(axes: Axis[], unit: number): Axis | undefined {
  const span = spanOfBox(axes)
  const wanted = elementCount(axes.map(({ size }) => size))
  if (span * unit <= READ_AHEAD_BYTES && span <= Math.max(65_536, 256 * wanted)) return undefined
  return axes.reduce((a, b) => (reachOf(b) > reachOf(a) ? b : a))
}

/** Halves the box until each part can be read at once. */
async function gather(storage: Storage, axes: Axis[], start: number, target: Units, place: number): Promise<void> {
  const unit = target.BYTES_PER_ELEMENT
  const widest = axisToHalve(axes, unit)
  if (!widest) {
    return copyBox(axes, 0, unitsOf(await storage.read(start * unit, spanOfBox(axes) * unit), unit), 0, target, place)
  }
  const half = Math.floor(widest.size / 2)
  const resized = (size: number): Axis[] => axes.map((axis) => (axis === widest ? { ...axis, size } : axis))
  await gather(storage, resized(half), start, target, place)
  await gather(storage, resized(widest.size - half), start + half * widest.from, target, place + half * widest.to)
}

function boxOf(view: TensorView): { axes: Axis[]; unit: number; first: number; contiguous: boolean } {
  // An element of 8 bytes moves as two units, along one more axis.
  const unit = Math.min(4, view.elementBytes)
  const parts = view.elementBytes / unit
  const axes = axesOf([...view.shape, parts], [...view.strides.map((stride) => stride * parts), 1])
  return { axes, unit, first: view.offset * parts, contiguous: axes.every(({ from, to }) => from === to) }
}

/** About how many separate places of its storage a view that is not empty is gathered from. */
export function partsOf(view: TensorView): number {
  const { axes, unit, contiguous } = boxOf(view)
  let parts = 1
  for (let axis = contiguous ? undefined : axisToHalve(axes, unit); axis; axis = axisToHalve(axes, unit)) {
    const half = Math.ceil(axis.size / 2)
    parts *= axis.size / half
    axis.size = half
  }
  return parts
}

/** The view must lie inside the storage. */
export function viewReader(view: TensorView, storage: Storage, set: FileSet, bandBytes = BAND_BYTES): ReadRange {
  const { axes, unit, first, contiguous } = boxOf(view)
  if (contiguous) {
    const whole = spanOf(view) * view.elementBytes === storage.bytes
    return (offset, length) => storage[whole ? 'stream' : 'read'](first * unit + offset, length)
  }

  // A band is some rows of the outermost axis whose rows fit in one, at one position along the axes before it.
  const cut = axes.findIndex(({ to }) => to * unit <= bandBytes)
  const rows = Math.floor(bandBytes / unit / axes[cut].to)
  const bandAround = async (at: number): Promise<{ offset: number; bytes: Uint8Array }> => {
    const position = axes.slice(0, cut + 1).map(({ size, to }) => Math.floor(at / unit / to) % size)
    position[cut] -= position[cut] % rows
    const sum = (side: 'from' | 'to'): number => position.reduce((total, i, axis) => total + i * axes[axis][side], 0)
    const bytes = await set.gathered.get(view, sum('to'), async () => {
      const outer = { ...axes[cut], size: Math.min(rows, axes[cut].size - position[cut]) }
      const band = new Uint8Array(outer.size * outer.to * unit)
      await gather(storage, [outer, ...axes.slice(cut + 1)], first + sum('from'), unitsOf(band, unit), 0)
      return band
    })
    return { offset: sum('to') * unit, bytes }
  }
  return async (offset, length) => {
    const result = new Uint8Array(length)
    for (let done = 0; done < length; ) {
      const band = await bandAround(offset + done)
      const part = band.bytes.subarray(offset + done - band.offset, offset + length - band.offset)
      result.set(part, done)
      done += part.length
    }
    return result
  }
}
