// A file that is not parsed, as one U8 tensor:  its size u64 LE | zeros | its bytes
// Such formats start with a header and end with the weights, so the weights stay in place when the header grows.
import { quote, WeightSyncError } from '../../errors.js'
import { qualify } from '../../weights/tensors/file-names.js'
import type { ReadRange, StoredTensor } from '../checkpoint.js'
import type { InputFile } from '../input-file.js'
import { about } from '../refusals.js'

const SIZE_BYTES = 8

/** Room for the file to grow in, since a tensor of another size would travel whole. */
const slackFor = (size: number): number => Math.min(2 ** 20, 1024 + Math.ceil(size / 256))

/** `held` is the size of the tensor that holds the file's last version, which is kept if it suits. */
export function byteFileTensor(path: string, file: InputFile, held = 0): StoredTensor {
  const needed = SIZE_BYTES + file.size
  const slack = slackFor(file.size)
  const capacity = held >= needed && held <= needed + 4 * slack ? held : needed + slack
  const start = capacity - file.size
  const size = Buffer.alloc(SIZE_BYTES)
  size.writeBigUInt64LE(BigInt(file.size))
  const read = async (offset: number, length: number): Promise<Uint8Array> => {
    if (offset >= start) return file.view(offset - start, length)
    const bytes = new Uint8Array(length)
    bytes.set(size.subarray(offset, offset + length))
    if (offset + length > start) bytes.set(await file.view(0, offset + length - start), start - offset)
    return bytes
  }
  return {
    name: qualify(path, ''),
    dtype: 'U8',
    shape: [capacity],
    read: (offset, length) => about(file.path, () => read(offset, length)),
  }
}

/** The file in a tensor that `byteFileTensor` made. */
export async function byteFileIn({ shape, read }: StoredTensor): Promise<{ size: number; read: ReadRange }> {
  const size = Number(Buffer.from(await read(0, SIZE_BYTES)).readBigUInt64LE())
  return { size, read: (offset, length) => read(shape[0] - size + offset, length) }
}

/** Takes the tensor's blocks in order, and gives `write` the file's bytes. */
export function byteFileWriter(
  path: string,
  capacity: number,
  write: (bytes: Uint8Array, position: number) => Promise<void>,
): (block: Uint8Array, offset: number) => Promise<void> {
  let start = -1
  return async (block, offset) => {
    if (offset === 0 && block.length >= SIZE_BYTES) {
      start = capacity - Number(new DataView(block.buffer, block.byteOffset).getBigUint64(0, true))
    }
    if (start < SIZE_BYTES) {
      throw new WeightSyncError('bad_tensor', `The tensor for ${quote(path)} holds no file. Publish that file again.`)
    }
    await write(block.subarray(Math.max(0, start - offset)), Math.max(0, offset - start))
  }
}
