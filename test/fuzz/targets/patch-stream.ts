// An input is the body of an upload to the control API, as a patch stream.
import assert from 'node:assert/strict'
import { tmpdir } from 'node:os'
import { Readable } from 'node:stream'
import { ByteReader } from '../../../src/daemon/control/byte-reader.js'
import { decodePatches } from '../../../src/daemon/control/patch-upload.js'
import { DTYPES, unitBytes } from '../../../src/weights/tensors/dtypes.js'
import { tensorBytes } from '../../../src/weights/tensors/layout.js'
import { end, listing, patch, SPAN, text, whole } from '../../daemon/control/frames.js'
import { mutateBytes } from '../mutate-bytes.js'
import { JSON_WORDS, mutateJson } from '../mutate-json.js'
import type { Target } from '../target.js'

const jsonOf = (body: Buffer): Buffer => body.subarray(24, 24 + body.readUInt32LE(16))

export const target: Target = {
  covers: /daemon\/control\/(patch-upload|frames|stream-source)\.js/,
  words: [...JSON_WORDS, ...Object.keys(DTYPES), '\0\0\x20\0', '\0\0\0\x40'],
  seeds() {
    const w = { dtype: 'BF16', shape: [2, 3], data: new Uint16Array(6) }
    const large = { dtype: 'U8', shape: [SPAN + 3], data: new Uint8Array(SPAN + 3) }
    const model = {
      w,
      head: { ...w, tiedTo: 'w' },
      empty: { dtype: 'F32', shape: [0], data: w.data.subarray(6) },
      large,
    }
    const patches = [patch(3, SPAN, [7], Uint8Array.of(1)), whole(3, Uint8Array.of(1, 2, 3), SPAN), end(model)]
    return [
      [listing({ w }, { metadata: { a: 'b' }, files: { 'c.json': 'e30=' } }), whole(0, w.data), end()],
      [listing(model), patch(0, 12, [1, 4], Uint16Array.of(5, 6)), ...patches],
      [listing(model), whole(0, w.data), ...patches],
    ].map((frames) => Buffer.concat(frames))
  },
  mutate(input, random, other) {
    const json = jsonOf(input)
    const rest = input.subarray(24 + Math.ceil(json.length / 8) * 8)
    return random.chance(0.5)
      ? Buffer.concat([text(String(mutateJson(json, random, jsonOf(other)))), rest])
      : Buffer.concat([text(String(json)), mutateBytes(rest, random, other, target.words)])
  },
  async run(input) {
    const { source } = await decodePatches(new ByteReader(Readable.from([input])), { spillDir: tmpdir(), since: 'id' })
    try {
      let patches = 0
      // Backwards, so that frames wait in the file.
      for (const spec of source.layout.owners.reverse()) {
        let offset = 0
        while (offset < tensorBytes(spec)) {
          const run = await source.patch(spec.name, offset)
          assert(!run || run.values.length === run.indices.length * unitBytes(spec.dtype), 'A value is missing')
          patches += run ? 1 : 0
          offset += (run ?? (await source.read(spec.name, offset, Math.min(SPAN, tensorBytes(spec) - offset)))).length
        }
        assert(offset === tensorBytes(spec), 'The runs pass the end of their tensor')
      }
      const sums = [...(await source.sums()).values()].reduce((count, { length }) => count + length, 0)
      assert(sums === source.layout.blocks.length || sums + patches === 0, 'A sum is missing')
      return patches > 0 ? 'patches' : 'whole'
    } finally {
      await source.close()
    }
  },
}
