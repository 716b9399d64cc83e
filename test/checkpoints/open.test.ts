import { readFileSync, renameSync, rmSync, symlinkSync, truncateSync, utimesSync } from 'node:fs'
import { join } from 'node:path'
import { describe, expect, test } from 'vitest'
import { checkCompanions } from '../../src/checkpoints/companions.js'
import { openCheckpoint } from '../../src/checkpoints/open.js'
import { loadWeights, saveWeights } from '../../src/checkpoints/weights-file.js'
import { encodeSpfc2Header } from '../../src/framing/spfc-v2-header.js'
import { Layout } from '../../src/weights/tensors/layout.js'
import { f32, fixture, put, refusalOf, scratch } from './samples.js'

const INDEX = 'model.safetensors.index.json'
const entry = (name, start, end, count = 1) =>
  `"${name}":{"dtype":"F32","shape":[${count}],"data_offsets":[${start},${end}]}`

function safetensors(entries, dataBytes, length = entries.join().length + 2) {
  const start = Buffer.alloc(8)
  start.writeUInt32LE(length)
  return Buffer.concat([start, Buffer.from(`{${entries.join()}}`), Buffer.alloc(dataBytes)])
}

test.each([
  ['an empty file', '', /cut short \(it is empty\)/],
  ['an error page', '\n<!DOCTYPE html><title>401</title>', /HTML/],
  ['a JSON error', '{"error":"Unauthorized"}', /JSON without/],
  ['an index with a comment', '// shards\n{"weight_map":{}}', /not valid JSON/],
  ['a GGUF file', 'GGUF\x03\0\0\0\0\0\0\0', /GGUF/],
  ['a plain pickle', Buffer.from('\x80\x04}.', 'latin1'), /plain pickle/],
  ['overlapping offsets', safetensors([entry('a', 0, 4), entry('b', 2, 6)], 6), /"a" and "b" overlap/],
  ['a gap', safetensors([entry('a', 4, 8)], 8), /gap/],
  ['a wrong size', safetensors([entry('a', 0, 8)], 8), /needs 4 bytes/],
  ['a repeated name', safetensors([entry('a', 0, 4), entry('a', 4, 8)], 8), /two tensors are named/],
  ['trailing bytes', safetensors([entry('a', 0, 4)], 9), /5 bytes follow/],
  ['no tensors', safetensors([], 0), /no tensors/],
  ['a huge header', safetensors([], 0, 2 ** 31), /over the limit of 100 MB/],
  ['ZeRO-3 placeholders', safetensors([entry('a.weight', 0, 0, 0), entry('b.weight', 0, 0, 0)], 0), /ZeRO-3/],
  ['a delta', encodeSpfc2Header({ model: 'm' }, new Layout([]), '00'.repeat(8)), /delta.*weightsync push/],
])('%s is refused with its name and the cause', async (_, bytes, cause) => {
  const { message } = await refusalOf(put(scratch(), 'input', bytes))
  expect(message).toMatch(/^Cannot read ".*input": /)
  expect(message).toMatch(cause)
})

test('a missing file is not found, and an abort stops a load', async () => {
  expect((await refusalOf(join(scratch(), 'none'))).code).toBe('not_found')
  expect((await refusalOf(fixture('checkpoints/plain.pt'), { signal: AbortSignal.abort() })).code).toBe('aborted')
})

test('a file that is rewritten fails, and one that is replaced is read to its end', async () => {
  const [path, other] = [join(scratch(), 'a.safetensors'), join(scratch(), 'b.safetensors')]
  await saveWeights(path, { w: f32(1) })
  await saveWeights(other, { w: f32(2) })
  const replaced = await openCheckpoint(path)
  await saveWeights(path, { w: f32(3) })
  utimesSync(path, 1, 1)
  const rewritten = await openCheckpoint(path)
  put(path, '', readFileSync(other))
  expect(await replaced.read('w', 0, 4)).toEqual(new Uint8Array(f32(1).data.buffer))
  await expect(rewritten.read('w', 0, 4)).rejects.toThrow(/changed while it was being read/)
  await Promise.all([replaced.close(), rewritten.close()])
})

describe('folders', () => {
  test('a missing shard, or a missing index, is named', async () => {
    const folder = scratch('checkpoints/sharded')
    rmSync(join(folder, 'model-00002-of-00002.safetensors'))
    expect((await refusalOf(folder)).message).toContain('"model-00002-of-00002.safetensors" is missing')
    rmSync(join(folder, INDEX))
    expect((await refusalOf(folder)).message).toContain('no index')
  })

  test.each(['../x', '/x', 'a/../../x', '..\\x', 'C:x'])('the shard or tag %s is not followed', async (name) => {
    const index = put(scratch(), INDEX, JSON.stringify({ weight_map: { w: name } }))
    expect((await refusalOf(index)).message).toContain('not inside its folder')
    expect((await refusalOf(join(put(scratch(), 'latest', name), '..'))).message).toContain('not inside its folder')
  })

  test.each(['utf8', 'utf16le'] as const)('text files may be %s, with a mark and CRLF', async (encoding) => {
    const [run, sharded] = [scratch('checkpoints/deepspeed'), scratch('checkpoints/sharded')]
    for (const path of [join(run, 'latest'), join(sharded, INDEX)]) {
      put(path, '', Buffer.from(`\ufeff${readFileSync(path, 'utf8')}\n`.replaceAll('\n', '\r\n'), encoding))
    }
    expect((await loadWeights(sharded)).tensors).toEqual((await loadWeights(run)).tensors)
  })

  test('a hub cache is read through its links, but no link leads to other files', async () => {
    const cache = scratch()
    const snapshot = join(cache, 'snapshots', 'abc')
    await saveWeights(snapshot, { w: f32(1) })
    put(cache, 'refs/main', 'abc')
    put(cache, 'blobs/config', '{}')
    renameSync(join(snapshot, 'model.safetensors'), join(cache, 'blobs/weights'))
    symlinkSync('../../blobs/weights', join(snapshot, 'model.safetensors'))
    symlinkSync('../../blobs/config', join(snapshot, 'config.json'))
    symlinkSync(put(scratch(), 'private', 'text'), join(snapshot, 'vocab.txt'))
    for (const path of [cache, snapshot]) {
      const { files, notes } = await loadWeights(path)
      expect([...files.keys()]).toEqual(['config.json'])
      expect(notes).toEqual([expect.stringMatching(/"vocab.txt".*outside the folder/)])
    }
  })

  test('companions are the config and the like, and the Trainer gives the step', async () => {
    const folder = scratch('checkpoints/sharded')
    const unwanted = ['.secret.json', 'optimizer.pt', 'tf_model.h5', 'checkpoint-5/config.json', 'checkpoint-5/a.pt']
    for (const name of ['1_Pooling/config.json', 'spiece.model', ...unwanted]) put(folder, name, 'x')
    truncateSync(put(folder, 'corpus.txt', ''), 65 * 2 ** 20)
    put(folder, 'trainer_state.json', '{"global_step": 12, "epoch": 1.5}')
    const { files, notes, step, epoch } = await loadWeights(folder)
    expect([...files.keys()]).toEqual(['1_Pooling/config.json', 'config.json', 'spiece.model'])
    expect(notes.join()).toMatch(/"checkpoint-5\/".*"corpus.txt"/)
    expect([step, epoch]).toEqual([12, 1.5])
  })
})

describe('checkCompanions', () => {
  test.each([
    ...['', '/a', '../a', 'a/../b', 'a//b', 'a\\b', 'C:a', 'a\n', 'NUL.txt', 'a/com1', 'a.', '.git/config'].map(
      (name) => [[name]],
    ),
    ...['Model.safetensors', `${INDEX}/a`, 'model-00001-of-00002.safetensors'].map((name) => [[name]]),
    [['a.json', 'A.json']],
    [['a', 'A/b']],
    [['a/b', 'a']],
    [['\u00e9', 'e\u0301']],
  ])('refuses %j', (names) => {
    expect(() => checkCompanions(names.map((name) => [name, 1]))).toThrow(/cannot be a companion file/)
  })

  test('takes 256 files of 64 MiB, and no more', () => {
    const files = (count, size) => Array.from({ length: count }, (_, index): [string, number] => [`d/${index}`, size])
    expect(() => checkCompanions(files(256, 2 ** 18))).not.toThrow()
    expect(() => checkCompanions(files(257, 0))).toThrow(/at most/)
    expect(() => checkCompanions(files(256, 2 ** 18 + 1))).toThrow(/at most/)
  })
})
