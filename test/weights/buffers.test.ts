import { expect, test } from 'vitest'
import { own, release, share } from '../../src/weights/memory/buffers.js'

const large = () => new Uint8Array(100_000).fill(7)

test('memory is freed by its last user, through any view of it', () => {
  const bytes = own(large())
  const view = share(bytes.subarray(10, 20))
  release(bytes)
  expect([bytes.length, view[0]]).toEqual([100_000, 7])
  release(view)
  expect([bytes.length, view.length]).toEqual([0, 0])
})

test.each([
  ['bytes that nobody has counted', large],
  ['a view into more memory', () => own(large().subarray(1))],
  ['a small buffer', () => own(new Uint8Array(100).fill(7))],
])('%s are never freed', (_, make) => {
  const bytes = make()
  release(share(bytes))
  release(bytes)
  expect(bytes[0]).toBe(7)
})
