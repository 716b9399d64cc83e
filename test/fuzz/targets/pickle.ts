// An input is a byte that picks a `--key`, and then a pickle or a whole file of torch.save's legacy format.
import { py } from '../../checkpoints/samples.js'
import { noise } from '../../weights/codec-samples.js'
import { CheckpointReader } from '../checkpoint-reader.js'
import { fixtures } from '../fixtures.js'
import { mutatePickle, OPERATIONS } from '../mutate-pickle.js'
import type { Target } from '../target.js'
import { readArchive, writeArchive } from '../zip-archive.js'

const KEYS = ['.', 'model', 'module', 'model.0']
const LEGACY_MAGIC = Buffer.from('6cfc9c46f9206aa85019', 'hex')
/** The last is too wide for a view of it to be read at once. */
const STORAGES = [...Array(24).keys(), 'wide'].map((key, at) => ({
  key: String(key),
  name: `a/data/${key}`,
  data: noise(key === 'wide' ? 2 ** 19 : 1024, at),
}))

const reader = new CheckpointReader()

const isLegacy = (bytes: Buffer): boolean => bytes.subarray(0, 32).includes(LEGACY_MAGIC)

/** Forms that no fixture has. */
function writtenPickles(): Buffer[] {
  const w = py.tensor([2, 2], [1, 2])
  const model = py.dict({ w })
  const scalar = (type: string) =>
    `cnumpy.core.multiarray\nscalar\n${py.tuple(`cnumpy\ndtype\n${py.tuple(py.text(type))}R`, 'C\x04\x01\0\0\0')}R`
  return [
    py.dict({ w: py.tensor([2, 3, 2], [1, 40_000, 9]).replace(py.text('0'), py.text('wide')) }),
    py.dict({ model: `ccollections\nOrderedDict\n${py.tuple(py.tuple(py.tuple(py.text('w'), w)))}R` }),
    py.dict({ model, step: scalar('i4'), epoch: scalar('f4'), args: py.dict({ tensor_model_parallel_size: 'K\x01' }) }),
    py.dict({ state: `${py.dict({ model, ema: model, 'a b': model })}q\0`, again: py.tuple('h\0', 'h\0') }),
    py.dict({ model: py.dict({ 0: model, 1: `${py.tuple(model)}q\0`, 2: py.tuple('h\0', 'h\0') }), 'model.0': w }),
  ].map((pickle) => Buffer.from(`\x80\x04${pickle}.`, 'latin1'))
}

function archiveOf(data: Buffer): Buffer {
  const isNamed = ({ key }) => data.includes(`\0${key}`) || data.includes(String.fromCharCode(key.length) + key)
  return writeArchive([{ name: 'a/data.pkl', data }, ...STORAGES.filter(isNamed)])
}

export const target: Target = {
  covers: /pytorch\/(?!zip|storage)/,
  words: OPERATIONS,
  seeds() {
    const pickles = fixtures(/\.(pt|pth|bin|tar)$/).map((file) =>
      isLegacy(file) ? file : readArchive(file).find(({ name }) => name.endsWith('/data.pkl')).data,
    )
    return [...pickles, ...writtenPickles()].map((pickle) => Buffer.concat([Buffer.of(255), pickle]))
  },
  mutate(input, random, other) {
    if (random.chance(0.02)) return Buffer.from(input).fill(random.below(KEYS.length + 1), 0, 1)
    return Buffer.concat([input.subarray(0, 1), mutatePickle(input.subarray(1), random, other.subarray(1))])
  },
  expansion: (input) => reader.weightBytes + reader.fileBytes - input.length,
  run(input) {
    const data = input.subarray(1)
    return reader.read(isLegacy(data) ? data : archiveOf(data), KEYS[input[0]])
  },
  close: () => reader.close(),
}
