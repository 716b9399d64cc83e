import { describe, expect, test } from 'vitest'
import { Files } from '../../src/history/folder/files.js'
import { diskVolume, memoryVolume } from '../../src/history/folder/volume.js'
import { sha256 } from '../../src/history/records/record.js'
import { Store } from '../../src/history/store/store.js'
import { scratchDir } from '../support/nodes.js'
import { SimulatedDisk } from './simulated-disk.js'

const text = async (volume, path) => Buffer.from(await volume.read(path)).toString()
const pieceOf = (bytes) => ({ hash: sha256(bytes), size: bytes.length })

describe.each([
  ['disk', () => diskVolume(scratchDir())],
  ['memory', memoryVolume],
  ['simulated', () => new SimulatedDisk()],
])('the %s volume', (_, make) => {
  test('writes, appends, and replaces by rename', async () => {
    const volume = make()
    await volume.write('a', Buffer.from('a longer text'))
    await volume.write('a', Buffer.from('one'))
    await volume.append('a', Buffer.from(' two'))
    await volume.append('b', Buffer.from('old'))
    await volume.rename('a', 'b')
    await volume.syncFolder('.')
    expect([await volume.read('a'), await text(volume, 'b')]).toEqual([undefined, 'one two'])
  })

  test('lets a missing file be read, removed and listed, but not renamed', async () => {
    const volume = make()
    await volume.write('kept', Buffer.from('kept'))
    await volume.remove('none')
    expect([await volume.read('none'), await volume.list('none')]).toEqual([undefined, new Map()])
    await expect(volume.rename('none', 'kept')).rejects.toMatchObject({ code: 'ENOENT' })
    expect(await text(volume, 'kept')).toBe('kept')
    expect(await volume.freeBytes()).toBeGreaterThan(0)
  })

  test('lists every file below a folder with its size, and no other', async () => {
    const volume = make()
    for (const folder of ['a/b/c', 'a/b/c', 'ab']) await volume.makeFolder(folder)
    const sizes = { 'a/empty': 0, 'a/b/c/deep': 5, 'ab/other': 1, 'a/removed': 2 }
    for (const [path, size] of Object.entries(sizes)) await volume.write(path, Buffer.alloc(size))
    await volume.remove('a/removed')
    expect(Object.fromEntries(await volume.list('a'))).toEqual({ 'a/empty': 0, 'a/b/c/deep': 5 })
  })

  test('counts the same use while running as after a new scan', async () => {
    const files = new Files(make())
    await files.writeSealed('models/m/head', { a: 1 })
    await files.replace('models/m/log/0', Buffer.alloc(5000))
    await files.append('models/m/log/0', Buffer.alloc(5000))
    await files.replace('pieces/x', Buffer.alloc(1))
    await files.replace('pieces/y', Buffer.alloc(1))
    await files.remove('pieces/x')
    await files.volume.write('pieces/y.tmp7', Buffer.alloc(1))
    const again = new Files(files.volume)
    await again.scan()
    expect([again.used, await again.readSealed('models/m/head')]).toEqual([files.used, { a: 1 }])
    expect([...(await files.volume.list('pieces')).keys()]).toEqual(['pieces/y'])
  })

  test('grants room to one of two reservations that would not both fit, until it is released', async () => {
    const store = await Store.open(new Files(make()), { maxBytes: 1_000_000 })
    const [first, second] = [store.reservation('The first'), store.reservation('The second')]
    expect(await Promise.allSettled([first.reserve(600_000), second.reserve(600_000)])).toMatchObject([
      { status: 'fulfilled' },
      { reason: { code: 'over_budget', details: { shortfall: 200_000 + 64 * 1024 } } },
    ])
    await first.release()
    await second.reserve(600_000)
    expect(store.reserved).toBe(600_000)
  })

  test('keeps fetched pieces for a transfer to resume, until their room is needed', async () => {
    const store = await Store.open(new Files(make()), { maxBytes: 1_000_000 })
    const [fetched, awaited] = [Buffer.alloc(400_000, 1), Buffer.alloc(400_000, 2)]
    const transfer = store.reservation('A transfer')
    await transfer.expect([fetched, awaited].map(pieceOf))
    await transfer.put(sha256(fetched), fetched)
    expect((await store.collect(0, false)).freed).toBe(0)
    await transfer.release()
    expect([store.reserved, fetched.equals(await store.pieces.get(sha256(fetched)))]).toEqual([0, true])
    await store.reservation('Another').reserve(800_000)
    expect(store.pieces.all()).toEqual([])
  })
})
