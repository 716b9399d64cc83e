// An input is a file from torch.save, in its zip container.
import { crc32 } from 'node:zlib'
import { CheckpointReader } from '../checkpoint-reader.js'
import { fixtures } from '../fixtures.js'
import { mutateBytes, span } from '../mutate-bytes.js'
import type { Target } from '../target.js'
import { directoryOf, readArchive, writeArchive } from '../zip-archive.js'

const reader = new CheckpointReader()

/** Moves the sizes and the offset of the directory's last record into a zip64 extra field. */
function widenLast(zip: Buffer): Buffer {
  const [at, end] = [directoryOf(zip).at(-1), zip.length - 22]
  const extra = Buffer.from('\x01\0\x18\0'.padEnd(28, '\0'))
  for (const [i, field] of [24, 20, 42].entries()) {
    zip.copy(extra, 4 + i * 8, at + field, at + field + 4)
    zip.fill(255, at + field, at + field + 4)
  }
  zip.writeUInt16LE(extra.length, at + 30)
  zip.writeUInt32LE(zip.readUInt32LE(end + 12) + extra.length, end + 12)
  return Buffer.concat([zip.subarray(0, end), extra, zip.subarray(end)])
}

export const target: Target = {
  covers: /pytorch\/(zip|containers)\.js/,
  words: ['PK\x01\x02', 'PK\x03\x04', 'PK\x05\x06', 'PK\x06\x06', 'PK\x06\x07', '\x08\0', 'big', 'constants.pkl'],
  seeds: () => fixtures(/\.(pt|pth|bin|tar)$/).filter((file) => file.toString('latin1', 0, 2) === 'PK'),
  mutate(input, random, other) {
    if (random.chance(0.6)) {
      const at = random.pick([...directoryOf(input), input.length - 46, input.length - 92])
      const record = mutateBytes(input.subarray(at, at + 46), random, other, target.words)
      return Buffer.concat([input.subarray(0, at), Buffer.concat([record], 46), input.subarray(at + 46)])
    }
    const entries = readArchive(input)
    const entry = random.pick(entries)
    const folder = entry.name.split('/')[0]
    random.pick([
      () => Object.assign(entry, { deflated: !entry.deflated }),
      () => Object.assign(entry, { data: mutateBytes(entry.data, random, other, target.words) }),
      () => Object.assign(entry, { data: Buffer.alloc(span(random, 2 ** 18) - 1), deflated: true }),
      () => Object.assign(entry, { name: `${folder}/${random.pick(['data/0', 'byteorder', 'constants.pkl'])}` }),
      () => Object.assign(entry, { name: `${folder}/byteorder`, data: Buffer.from('big') }),
      () => entries.splice(entries.indexOf(entry), 1),
    ])()
    const zip = writeArchive(random.chance(0.5) ? random.shuffled(entries) : entries)
    return random.chance(0.2) ? widenLast(zip) : zip
  },
  repair(input) {
    const directory = directoryOf(input)
    for (const [i, { data }] of readArchive(input).entries()) input.writeUInt32LE(crc32(data), directory[i] + 16)
  },
  expansion: () => reader.weightBytes,
  run: (input) => reader.read(input),
  close: () => reader.close(),
}
