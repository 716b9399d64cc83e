import assert from 'node:assert/strict'
import { mkdtempSync, rmSync, writeFileSync } from 'node:fs'
import { tmpdir } from 'node:os'
import { join } from 'node:path'
import { crc32 } from 'node:zlib'
import type { StoredTensor } from '../../src/checkpoints/checkpoint.js'
import { NativeState } from '../../src/checkpoints/distributed/native.js'
import { contentsOf } from '../../src/checkpoints/distributed/read.js'
import { readWeightsFile } from '../../src/checkpoints/file.js'
import { FileSet, InputFile, READ_AHEAD_BYTES } from '../../src/checkpoints/input-file.js'
import { openCheckpoint } from '../../src/checkpoints/open.js'
import { Layout } from '../../src/weights/tensors/layout.js'

/** A small file may rightly expand to 256 MiB, and reading it all would only slow the fuzzer. */
const MAX_READ_BYTES = 2 ** 20

/** Reads checkpoints from memory, for speed. One in sixteen of those that load is opened as a real file too. */
export class CheckpointReader {
  /** The size of the last input's weights, if it had any. */
  weightBytes = 0
  fileBytes = 0
  readonly #window = { buffer: Buffer.alloc(READ_AHEAD_BYTES), start: 0, end: 0 }
  readonly #set = new FileSet()
  #folder: string | undefined

  async read(bytes: Buffer, key?: string): Promise<string> {
    this.weightBytes = 0
    this.fileBytes = bytes.length
    await this.#set.close()
    const { format, tensors, notes } = await readWeightsFile(this.#fileOf(bytes), key)
    await this.#readTensors(tensors)
    if (crc32(bytes) % 16 === 0) await this.#readFromDisk(bytes, key)
    return `${format} ${notes[0]?.slice(0, 8)}`
  }

  /** `dataOf` gives the bytes of a file that the metadata names. */
  async readDistributed(metadata: Buffer, dataOf: (name: string) => Buffer, key?: string): Promise<string> {
    this.weightBytes = 0
    const state = new NativeState(async (name) => this.#fileOf(dataOf(name)))
    state.add(metadata)
    const { tensors, notes } = await contentsOf(state, key)
    await this.#readTensors(tensors)
    return `${tensors.length} ${notes[0]?.slice(0, 8)}`
  }

  close(): void {
    if (this.#folder) rmSync(this.#folder, { recursive: true })
    this.#folder = undefined
  }

  #fileOf(bytes: Buffer): InputFile {
    const stats = { size: BigInt(bytes.length), mtimeNs: 0n }
    const handle = {
      read: async (target, at, length, from) => ({ bytesRead: bytes.copy(target, at, from, from + length) }),
      stat: async () => stats,
    }
    return new InputFile('input', this.#set, handle, stats, this.#window)
  }

  async #readFromDisk(bytes: Buffer, key?: string): Promise<void> {
    this.#folder ??= mkdtempSync(join(tmpdir(), 'weightsync-fuzz-'))
    writeFileSync(join(this.#folder, 'input'), bytes)
    const checkpoint = await openCheckpoint(join(this.#folder, 'input'), { key })
    await this.#readValues(checkpoint.layout, checkpoint.read).finally(checkpoint.close)
  }

  #readTensors(tensors): Promise<void> {
    const byName = new Map<string, StoredTensor>(tensors.map((tensor) => [tensor.name, tensor]))
    return this.#readValues(new Layout(tensors), (name, offset, length) => byName.get(name).read(offset, length))
  }

  async #readValues(layout: Layout, read): Promise<void> {
    this.weightBytes = layout.bytes
    let done = 0
    for (const { tensor, offset, length } of layout.blocks) {
      assert((await read(tensor.name, offset, length)).length === length, 'A read gives the wrong number of bytes')
      done += length
      if (done > MAX_READ_BYTES) return
    }
  }
}
