import { readFileSync } from 'node:fs'
import fc from 'fast-check'
import { describe, expect, test } from 'vitest'
import { openCheckpoint } from '../../../src/checkpoints/open.js'
import { unpickle } from '../../../src/checkpoints/pytorch/pickle.js'
import { loadWeights } from '../../../src/checkpoints/weights-file.js'
import { WeightSyncError } from '../../../src/errors.js'
import { fixture, put, py, refusalOf, scratch, torchZip } from '../samples.js'

const SEEDED = { seed: 4, numRuns: 150 }
const edits = fc.array(fc.tuple(fc.noBias(fc.nat()), fc.noBias(fc.nat(255))), { minLength: 1, maxLength: 3 })

function edited(bytes, changes) {
  const copy = Buffer.from(bytes)
  for (const [at, value] of changes) copy[at % copy.length] = value
  return copy
}

function expectNamed(error) {
  expect(error).toBeInstanceOf(WeightSyncError)
  expect(error.code, error.message).not.toMatch(/internal|io_error/)
}

describe('damaged files', () => {
  test.each(['protocol-2.pt', 'deflated.pt'])('%s gives the same weights or a named error', async (name) => {
    const [path, folder] = [fixture(`checkpoints-extra/${name}`), scratch()]
    const [bytes, { tensors }] = [readFileSync(path), await loadWeights(path)]
    const property = fc.asyncProperty(edits, (changes) =>
      loadWeights(put(folder, name, edited(bytes, changes))).then(
        (loaded) => void expect(loaded.tensors).toEqual(tensors),
        expectNamed,
      ),
    )
    await fc.assert(property, SEEDED)
  })

  test.each(['checkpoints-extra/legacy-2.pt', 'checkpoints-extra/legacy-5.pt', 'checkpoints/dtypes.safetensors'])(
    '%s, which has no checksum, loads or gives a named error',
    async (name) => {
      const [bytes, folder] = [readFileSync(fixture(name)), scratch()]
      const property = fc.asyncProperty(edits, (changes) =>
        loadWeights(put(folder, 'a', edited(bytes, changes))).then(() => {}, expectNamed),
      )
      await fc.assert(property, SEEDED)
    },
  )

  test.each(['plain.pt', 'legacy.pth', 'dtypes.safetensors'])('%s cut anywhere is cut short', async (name) => {
    const [bytes, folder] = [readFileSync(fixture(`checkpoints/${name}`)), scratch()]
    const property = fc.asyncProperty(fc.nat(bytes.length - 1), async (length) => {
      expect((await refusalOf(put(folder, 'a', bytes.subarray(0, length)))).message).toContain('cut short')
    })
    await fc.assert(property, { ...SEEDED, numRuns: 60 })
  })

  test('any run of opcodes ends in a value or a named error', () => {
    const opcodes = fc.constantFrom(...'NK()]}tRQ201qhaesubo.\x00\x01\x85\x86\x8a\x8c\x8d\x90\x92\x93\x94c\n')
    const property = fc.property(fc.array(opcodes, { maxLength: 40 }), (program) => {
      try {
        expect(unpickle(Buffer.from(`]q\x00}q\x01(NN${program.join('')}`, 'latin1')).value).toBeDefined()
      } catch (error) {
        expectNamed(error)
      }
    })
    fc.assert(property, { ...SEEDED, numRuns: 2000 })
  })

  test.each([
    ['in order', [0, 8]],
    ['backwards', [8, 0]],
    ['only at its end', [8]],
  ])('a bad CRC fails a tensor that is read %s, and again on a retry', async (_, offsets) => {
    const bytes = torchZip(py.dict({ w: py.tensor([4], [1]) }), Buffer.from('0123456789abcdef'))
    bytes[bytes.indexOf('0123')] ^= 1
    const checkpoint = await openCheckpoint(put(scratch(), 'a.pt', bytes))
    const readAll = async () => {
      for (const offset of offsets) await checkpoint.read('w', offset, 8)
    }
    await expect(readAll()).rejects.toThrow(/a\.pt.*fails its CRC/)
    await expect(readAll()).rejects.toThrow(/fails its CRC/)
    await checkpoint.close()
  })
})

describe('bombs', () => {
  const tensor = py.tensor([4], [1])
  const doubling = Array.from({ length: 60 }, () => `q\x000${py.dict({ a: 'h\x00', b: 'h\x00' })}`).join('')
  test.each([
    ['open marks', '('.repeat(2000), /1000 levels/],
    ['deep nesting', py.dict({ model: py.dict({ w: tensor, x: `N${'\x85'.repeat(100_000)}` }) }), /100 levels/],
    ['a dict that holds itself', py.dict({ model: `}q\x00(${py.text('w')}${tensor}${py.text('x')}h\x00u` }), /itself/],
    ['2^60 paths', py.dict({ model: py.dict({ w: tensor, x: `}${doubling}` }) }), /nested values/],
    ['endless objects', '}0'.repeat(4_000_001), /4000000 objects/],
    ['a huge string', '\x8d\xff\xff\xff\xff\xff\xff\xff\x7f', /cut short/],
    ['a huge shape', py.dict({ w: py.tensor([2 ** 40], [1]) }), /outside its storage/],
    ['an offset past the end', py.dict({ w: py.tensor([4], [1], 1) }), /outside its storage/],
    ['a negative stride', py.dict({ w: py.tensor([4], [-1], 3) }), /broken description/],
    ['stride 0', py.dict({ w: py.tensor([2 ** 50, 2 ** 50], [0, 0]) }), /expand to over/],
  ])('%s is refused', async (_, pickle, cause) => {
    expect((await refusalOf(put(scratch(), 'a.pt', torchZip(pickle)))).message).toMatch(cause)
  })

  test('a cycle beside the weights is harmless', async () => {
    const pickle = py.dict({ model: py.dict({ w: tensor }), trainer: ']q\x00h\x00a' })
    expect([...(await loadWeights(put(scratch(), 'a.pt', torchZip(pickle)))).tensors.keys()]).toEqual(['w'])
  })
})
