import { expect, test } from 'vitest'
import { ReadWriteLock } from '../../src/weights/memory/lock.js'

test('a waiting writer goes before readers that come after it', async () => {
  const lock = new ReadWriteLock()
  const order = []
  const pass = (name) => (release) => {
    order.push(name)
    release()
  }
  const first = await lock.read()
  const waiting = [lock.write().then(pass('writer')), lock.read().then(pass('reader'))]
  first()
  first()
  await Promise.all(waiting)
  expect([order, lock.readers]).toEqual([['writer', 'reader'], 0])
})

test('a writer that steps back lets the readers behind it in', async () => {
  const lock = new ReadWriteLock()
  const stuck = await lock.read()
  const left = lock.presentReadersLeft()
  const patience = new AbortController()
  const writing = lock.write(patience.signal)
  const reading = lock.read()
  patience.abort(new Error('too long'))
  await expect(writing).rejects.toThrow('too long')
  await reading
  expect(lock.readers).toBe(2)
  stuck()
  await left
  expect(lock.readers).toBe(1)
})
