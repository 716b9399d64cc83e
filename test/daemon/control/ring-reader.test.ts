import { closeSync, openSync, writeSync } from 'node:fs'
import { join } from 'node:path'
import { PassThrough } from 'node:stream'
import fc from 'fast-check'
import { expect, onTestFinished, test } from 'vitest'
import { ByteReader } from '../../../src/daemon/control/byte-reader.js'
import { RingReader } from '../../../src/daemon/control/ring-reader.js'
import { scratch } from '../../support/daemon.js'
import { noise } from '../../weights/codec-samples.js'

const SIZE = { segments: 3, segmentBytes: 50 }
const word = (count) => Buffer.from(Uint32Array.of(count).buffer)

function ringFile() {
  const fd = openSync(join(scratch(), 'ring'), 'w+')
  onTestFinished(() => closeSync(fd))
  return fd
}

test('ranges keep their bytes however late they are read, and a client that reuses each segment at once is never stuck', async () => {
  const fd = ringFile()
  const reads = fc.array(fc.tuple(fc.integer({ min: 1, max: 50 }), fc.boolean()), { minLength: 1, maxLength: 30 })
  const property = fc.asyncProperty(reads, async (plan) => {
    const sent = noise(
      plan.reduce((sum, [length]) => sum + length, 0),
      plan.length,
    )
    const body = new PassThrough()
    let written = 0
    const writeSegment = () => {
      const segment = sent.subarray(written, written + SIZE.segmentBytes)
      if (segment.length === 0) return
      writeSync(fd, segment, 0, segment.length, written % (SIZE.segments * SIZE.segmentBytes))
      written += segment.length
      body[written === sent.length ? 'end' : 'write'](word(segment.length))
    }
    for (let count = 0; count < SIZE.segments; count++) writeSegment()
    const reader = new RingReader({ fd, ...SIZE }, new ByteReader(body, 5000), writeSegment)
    const got = new Uint8Array(sent.length)
    const held = []
    const readHeld = () => {
      for (const [range, target] of held.splice(0)) {
        range.read(target, 0)
        range.release()
      }
    }
    let at = 0
    for (const [length, isLocated] of plan) {
      const target = got.subarray(at, at + length)
      const range = isLocated && (await reader.locate(length))
      if (range) held.push([Object.assign(range, { hurry: readHeld }), target])
      else expect(await reader.fill(target)).toBe(length)
      at += length
    }
    readHeld()
    expect([got, await reader.fill(new Uint8Array(1)), reader.hasEnded]).toEqual([sent, 0, true])
  })
  await fc.assert(property, { seed: 15, numRuns: 300 })
})

test.each([
  ['an empty segment', [word(0)], 'malformed'],
  ['an overfull one', [word(51)], 'malformed'],
  ['a short one before the last', [word(9), word(50)], 'malformed'],
  ['half a count', [word(50).subarray(0, 2)], 'malformed'],
  ['a file that was never given its size', [word(50)], 'truncated'],
])('%s is refused', async (_, words, code) => {
  const fd = ringFile()
  writeSync(fd, new Uint8Array(10))
  const body = new ByteReader(new PassThrough().end(Buffer.concat(words)))
  await expect(new RingReader({ fd, ...SIZE }, body, () => {}).fill(new Uint8Array(20))).rejects.toMatchObject({ code })
})
