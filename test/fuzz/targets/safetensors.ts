// An input is a safetensors file.
import assert from 'node:assert/strict'
import {
  encodeSafetensorsHeader,
  LENGTH_BYTES,
  parseSafetensorsHeader,
} from '../../../src/checkpoints/safetensors-header.js'
import { DTYPES } from '../../../src/weights/tensors/dtypes.js'
import { tensorBytes } from '../../../src/weights/tensors/layout.js'
import { CheckpointReader } from '../checkpoint-reader.js'
import { fixtures } from '../fixtures.js'
import { mutateBytes } from '../mutate-bytes.js'
import { JSON_WORDS, jsonBytes, mutateJson } from '../mutate-json.js'
import type { Target } from '../target.js'

const reader = new CheckpointReader()

const headerOf = (file: Buffer): Buffer => file.subarray(LENGTH_BYTES, LENGTH_BYTES + file.readUInt32LE())

function fileOf(json: Buffer, data: Buffer): Buffer {
  const file = Buffer.concat([Buffer.alloc(LENGTH_BYTES), json, data])
  file.writeUInt32LE(json.length)
  return file
}

/** Gives each tensor the offsets, and the file the length, that the shapes call for. */
function placeAnew(json: Buffer): Buffer {
  const header = JSON.parse(String(json))
  let end = 0
  for (const entry of Object.values(header).filter((member) => member.shape)) {
    entry.data_offsets = [end, end + tensorBytes(entry)]
    end = entry.data_offsets[1]
  }
  return fileOf(jsonBytes(header), Buffer.alloc(Math.min(end, 65_536)))
}

export const target: Target = {
  covers: /checkpoints\/(safetensors-(file|header)|json-text|recognise|names)\.js|weights\/(layout|dtypes)\.js/,
  words: [...JSON_WORDS, ...Object.keys(DTYPES), '"__metadata__":null,', '"a.weight"', '\xef\xbb\xbf', '\xff\xfe'],
  seeds() {
    const w = { name: 'module.w', dtype: 'BF16', shape: [2, 3] }
    const tensors = [{ ...w, name: 'module.head', tiedTo: w.name }, w, { name: 'empty', dtype: 'F32', shape: [0] }]
    const written = [true, false].map((omitTied) => {
      const facts = { step: 7n, model: 'policy', metadata: { epoch: '1.5', format: 'pt' }, omitTied }
      const { bytes, dataBytes } = encodeSafetensorsHeader(tensors, facts)
      return Buffer.concat([bytes, Buffer.alloc(dataBytes, 1)])
    })
    return [...fixtures(/\.safetensors$/), ...written]
  },
  mutate(input, random, other) {
    const old = headerOf(input)
    const json = random.chance(0.7)
      ? mutateJson(old, random, headerOf(other))
      : mutateBytes(old, random, other, target.words)
    return random.chance(0.3) ? placeAnew(json) : fileOf(json, input.subarray(LENGTH_BYTES + old.length))
  },
  async run(input) {
    const outcome = await reader.read(input)
    if (!outcome.startsWith('safetensors')) return outcome
    const { layout, offsets, dataBytes, ...facts } = parseSafetensorsHeader(headerOf(input))
    assert(layout.bytes === dataBytes, 'The tensors do not fill the data')
    const { bytes } = encodeSafetensorsHeader(layout.tensors, { ...facts, omitTied: true })
    assert.deepEqual(parseSafetensorsHeader(bytes.subarray(LENGTH_BYTES)).layout.tensors, layout.tensors)
    return outcome
  },
  close: () => reader.close(),
}
