import { setImmediate } from 'node:timers/promises'
import { expect, test } from 'vitest'
import { FrameBatcher } from '../../src/streams/frame-batcher.js'

/** A Noise stream that is full, and so keeps all that it is given. */
function fullStream() {
  const kept = []
  const stream = Object.assign(new EventTarget(), {
    status: 'open',
    writableNeedsDrain: true,
    send: (bytes) => kept.push(bytes) < 0,
  })
  new FrameBatcher(stream)
  return { stream, kept }
}

const windowUpdate = (bytes) => Buffer.from(`0001000000000003${bytes.toString(16).padStart(8, '0')}`, 'hex')

test('small frames go together, large ones alone, and all in order and as copies', async () => {
  const { stream, kept } = fullStream()
  const frames = [20, 30, 40_000, 50_000, 60].map((length, index) => Buffer.alloc(length, index + 1))
  const all = Buffer.concat(frames)
  for (const frame of frames) {
    expect(stream.send(frame)).toBe(false)
    frame.fill(0)
  }
  await setImmediate()
  expect(kept.map(({ length }) => length)).toEqual([50, 40_000, 50_000, 60])
  expect(Buffer.concat(kept).equals(all)).toBe(true)
})

test('a window update that has nothing to travel with still goes', async () => {
  const { stream, kept } = fullStream()
  stream.send(windowUpdate(100))
  await expect.poll(() => kept, { timeout: 60_000 }).toEqual([windowUpdate(100)])
})

test('window updates that grant half a window go within the turn', async () => {
  const { stream, kept } = fullStream()
  const updates = [windowUpdate(65_536), windowUpdate(65_536)]
  for (const update of updates) stream.send(update)
  await setImmediate()
  expect(kept).toEqual([Buffer.concat(updates)])
})
