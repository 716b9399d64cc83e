import { expect, test, vi } from 'vitest'
import { SharedArrays } from '../../src/weights/memory/arrays.js'
import { MemoryLedger } from '../../src/weights/memory/ledger.js'

const MIB = 2 ** 20

function setUp(mayReuse, budget = 1000 * MIB) {
  let now = 0
  const timers = []
  const clock = { now: () => now, after: (_, action) => timers.push(action) }
  const memory = new MemoryLedger(budget)
  const collect = vi.fn()
  const { allocate } = new SharedArrays({ clock, memory, collect, mayReuse })
  const make = (mib, dtype = 'U8') => {
    const allowance = memory.allowance('A test')
    allowance.take(mib * MIB)
    const array = allocate({ dtype, shape: [(mib * MIB) / (dtype === 'U8' ? 1 : 4)] })
    memory.addUser([array])
    allowance.release()
    return array
  }
  const pass = (seconds) => {
    now += 1000 * seconds
    for (const action of timers.splice(0)) action()
  }
  return { memory, collect, make, pass, timers }
}

test('an array is reused only once its last user has gone, and is given up after a minute', () => {
  const { memory, collect, make, pass, timers } = setUp(true)
  const first = make(40)
  memory.addUser([first])
  memory.removeUser([first])
  expect(make(40).buffer === first.buffer).toBe(false)
  memory.removeUser([first])
  const again = make(40, 'F32')
  expect([again.buffer === first.buffer, again.constructor]).toEqual([true, Float32Array])
  memory.removeUser([again])
  pass(30)
  expect(collect).not.toHaveBeenCalled()
  pass(31)
  expect([collect.mock.calls.length, timers.length]).toEqual([1, 0])
})

test('spare arrays make way before new ones would pass the budget', () => {
  const { memory, collect, make } = setUp(true, 100 * MIB)
  memory.removeUser([make(60)])
  make(30)
  expect(collect).not.toHaveBeenCalled()
  make(50)
  expect(collect).toHaveBeenCalledOnce()
})

test('where callers may still see an array it is collected, and never reused', () => {
  const { memory, collect, make, pass } = setUp(false)
  const first = make(40)
  memory.removeUser([first])
  pass(1)
  expect(collect).toHaveBeenCalledOnce()
  expect(make(40).buffer === first.buffer).toBe(false)
})
