// As much of zip and zip64 as torch.save and common archivers write, read in place.
import { promisify } from 'node:util'
import { crc32, inflateRaw } from 'node:zlib'
import { formatBytes, quote } from '../../errors.js'
import { type FileBytes, MAX_INFLATED_BYTES, READ_AHEAD_BYTES } from '../input-file.js'
import { cutShort, damaged, refusal, unsupported } from '../refusals.js'
import type { Storage } from './storage.js'

const MAX_DIRECTORY_BYTES = 256 * 1024 * 1024

const END = { signature: Buffer.from('PK\x05\x06'), bytes: 22 }
const LOCATOR = { signature: 0x07064b50, bytes: 20 }
const END64 = { signature: 0x06064b50, bytes: 56 }
const CENTRAL = { signature: 0x02014b50, bytes: 46 }
const LOCAL = { signature: 0x04034b50, bytes: 30 }
const STORED = 0
const DEFLATED = 8

export interface ZipRecord {
  name: string
  encrypted: boolean
  method: number
  crc: number
  size: number
  packedSize: number
  headerAt: number
}

const u64 = (bytes: Buffer, at: number): number => Number(bytes.readBigUInt64LE(at))

async function locateDirectory(file: FileBytes): Promise<{ start: number; size: number }> {
  const length = Math.min(file.size, LOCATOR.bytes + END.bytes + 0xffff)
  const tail = await file.copy(file.size - length, length)
  const end = length < END.bytes ? -1 : tail.lastIndexOf(END.signature, length - END.bytes)
  if (end < 0) throw cutShort('its zip directory is missing')
  if (end < LOCATOR.bytes || tail.readUInt32LE(end - LOCATOR.bytes) !== LOCATOR.signature) {
    return { size: tail.readUInt32LE(end + 12), start: tail.readUInt32LE(end + 16) }
  }
  const at = u64(tail, end - LOCATOR.bytes + 8)
  const record = at + END64.bytes <= file.size ? await file.copy(at, END64.bytes) : undefined
  if (record?.readUInt32LE(0) !== END64.signature) throw damaged('its zip64 directory is not where it should be')
  return { size: u64(record, 40), start: u64(record, 48) }
}

/** Each field that was too small for its value has the real one in the extra field numbered 1. */
function widen(record: ZipRecord, extra: Buffer): void {
  let at = 0
  while (at + 4 <= extra.length && extra.readUInt16LE(at) !== 1) at += 4 + extra.readUInt16LE(at + 2)
  at += 4
  for (const field of ['size', 'packedSize', 'headerAt'] as const) {
    if (record[field] !== 0xffff_ffff || at + 8 > extra.length) continue
    record[field] = u64(extra, at)
    at += 8
  }
}

export async function readZipDirectory(file: FileBytes): Promise<Map<string, ZipRecord>> {
  const { start, size } = await locateDirectory(file)
  if (start + size > file.size) throw damaged('its zip directory lies outside it')
  if (size > MAX_DIRECTORY_BYTES) {
    throw refusal(`its zip directory is over the limit of ${formatBytes(MAX_DIRECTORY_BYTES)}.`, 'too_large')
  }
  const bytes = await file.copy(start, size)
  const records = new Map<string, ZipRecord>()
  let taken = 0
  for (let at = 0; at < size; ) {
    if (at + CENTRAL.bytes > size || bytes.readUInt32LE(at) !== CENTRAL.signature) {
      throw damaged('its zip directory has a broken record')
    }
    const extraAt = at + CENTRAL.bytes + bytes.readUInt16LE(at + 28)
    const commentAt = extraAt + bytes.readUInt16LE(at + 30)
    const record = {
      name: bytes.toString('utf8', at + CENTRAL.bytes, extraAt),
      encrypted: (bytes.readUInt16LE(at + 8) & 1) === 1,
      method: bytes.readUInt16LE(at + 10),
      crc: bytes.readUInt32LE(at + 16),
      packedSize: bytes.readUInt32LE(at + 20),
      size: bytes.readUInt32LE(at + 24),
      headerAt: bytes.readUInt32LE(at + 42),
    }
    widen(record, bytes.subarray(extraAt, commentAt))
    // Entries that lay over one another could have the same bytes inflated and summed any number of times.
    taken += LOCAL.bytes + record.packedSize
    if (record.headerAt + LOCAL.bytes + record.packedSize > start || taken > start || records.has(record.name)) {
      throw damaged(`its zip entry ${quote(record.name)} is out of place`)
    }
    records.set(record.name, record)
    at = commentAt + bytes.readUInt16LE(at + 32)
  }
  return records
}

export class ZipEntry implements Storage {
  readonly bytes: number
  readonly deflated: boolean
  readonly #file: FileBytes
  readonly #record: ZipRecord
  #dataAt: number | undefined
  #trusted: boolean
  /** The CRC of the first `#summed` bytes. */
  #crc = 0
  #summed = 0

  constructor(file: FileBytes, record: ZipRecord, checkCrc: boolean) {
    const { name, method, size, packedSize } = record
    if (record.encrypted || (method !== STORED && method !== DEFLATED) || (method && size > MAX_INFLATED_BYTES)) {
      throw unsupported(`its zip entry ${quote(name)} is compressed or encrypted; load it and torch.save it again.`)
    }
    if (method === STORED ? size !== packedSize : packedSize > 2 * MAX_INFLATED_BYTES) {
      throw damaged(`the sizes of its zip entry ${quote(name)} disagree`)
    }
    this.bytes = size
    this.deflated = method === DEFLATED
    this.#file = file
    this.#record = record
    this.#trusted = !checkCrc
  }

  async read(offset: number, length: number): Promise<Uint8Array> {
    while (!this.#trusted) await this.stream(this.#summed, Math.min(READ_AHEAD_BYTES, this.bytes - this.#summed))
    return this.#unchecked(offset, length)
  }

  async stream(offset: number, length: number): Promise<Uint8Array> {
    if (this.#trusted || offset !== this.#summed) return this.read(offset, length)
    const bytes = await this.#unchecked(offset, length)
    const crc = crc32(bytes, this.#crc)
    if (offset + length === this.bytes) {
      if (crc !== this.#record.crc) throw damaged(`its zip entry ${quote(this.#record.name)} fails its CRC`)
      this.#trusted = true
    }
    this.#crc = crc
    this.#summed += length
    return bytes
  }

  async #unchecked(offset: number, length: number): Promise<Uint8Array> {
    const { name, headerAt, method } = this.#record
    if (this.#dataAt === undefined) {
      const header = await this.#file.view(headerAt, LOCAL.bytes)
      if (header.readUInt32LE(0) !== LOCAL.signature) throw damaged(`its zip entry ${quote(name)} has no header`)
      this.#dataAt = headerAt + LOCAL.bytes + header.readUInt16LE(26) + header.readUInt16LE(28)
    }
    const dataAt = this.#dataAt
    if (method === STORED) return this.#file.view(dataAt + offset, length)
    const whole = await this.#file.set.inflated.get(this, this.bytes, () => this.#inflate(dataAt))
    return whole.subarray(offset, offset + length)
  }

  async #inflate(dataAt: number): Promise<Uint8Array> {
    const packed = await this.#file.copy(dataAt, this.#record.packedSize)
    const bytes = await promisify(inflateRaw)(packed, { maxOutputLength: this.bytes + 1 }).catch(() => undefined)
    if (bytes?.length !== this.bytes) throw damaged(`its zip entry ${quote(this.#record.name)} does not inflate`)
    return bytes
  }
}
