// Takes a zip archive apart and puts it together, so that an entry can change while sizes, offsets and CRCs stay right.
import { crc32, deflateRawSync, inflateRawSync } from 'node:zlib'

export interface ArchiveEntry {
  name: string
  data: Buffer
  deflated?: boolean
}

/** The offset of each record of the directory. */
export function directoryOf(zip: Buffer): number[] {
  const found: number[] = []
  for (let at = zip.indexOf('PK\x01\x02'); at >= 0; at = zip.indexOf('PK\x01\x02', at + 4)) found.push(at)
  return found
}

/** Throws on zip64 sizes, and on most damage. */
export function readArchive(zip: Buffer): ArchiveEntry[] {
  return directoryOf(zip).map((at) => {
    const header = zip.readUInt32LE(at + 42)
    const start = header + 30 + zip.readUInt16LE(header + 26) + zip.readUInt16LE(header + 28)
    const packed = zip.subarray(start, start + zip.readUInt32LE(at + 20))
    const deflated = zip.readUInt16LE(at + 10) === 8
    const name = zip.toString('latin1', at + 46, at + 46 + zip.readUInt16LE(at + 28))
    return { name, deflated, data: deflated ? inflateRawSync(packed, { maxOutputLength: 2 ** 20 }) : packed }
  })
}

export function writeArchive(entries: ArchiveEntry[]): Buffer {
  const [parts, directory] = [[], []]
  let at = 0
  for (const { name, data, deflated } of entries) {
    const packed = deflated ? deflateRawSync(data) : data
    const [local, record] = [Buffer.allocUnsafe(30 + name.length).fill(0), Buffer.allocUnsafe(46 + name.length).fill(0)]
    local.write('PK\x03\x04')
    local.writeUInt16LE(local.write(name, 30, 'latin1'), 26)
    record.write('PK\x01\x02')
    record.writeUInt16LE(deflated ? 8 : 0, 10)
    record.writeUInt32LE(crc32(data), 16)
    record.writeUInt32LE(packed.length, 20)
    record.writeUInt32LE(data.length, 24)
    record.writeUInt16LE(record.write(name, 46, 'latin1'), 28)
    record.writeUInt32LE(at, 42)
    parts.push(local, packed)
    directory.push(record)
    at += local.length + packed.length
  }
  const zip = Buffer.concat([...parts, ...directory, Buffer.from('PK\x05\x06'.padEnd(22, '\0'))])
  zip.writeUInt32LE(zip.length - 22 - at, zip.length - 10)
  zip.writeUInt32LE(at, zip.length - 6)
  return zip
}
