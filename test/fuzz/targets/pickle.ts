// An input is a byte that picks a `--key`, and then a pickle or a whole file of torch.save's legacy format.
import { noise } from '../../weights/codec-samples.js'
import { CheckpointReader } from '../checkpoint-reader.js'
import { fixtures } from '../fixtures.js'
import { mutatePickle, OPERATIONS } from '../mutate-pickle.js'
import type { Target } from '../target.js'
import { readArchive, writeArchive } from '../zip-archive.js'

const KEYS = ['.', 'model', 'module', 'model.0']
const LEGACY_MAGIC = Buffer.from('6cfc9c46f9206aa85019', 'hex')
const STORAGES = Array.from({ length: 24 }, (_, key) => ({ name: `a/data/${key}`, data: noise(1024, key) }))

const reader = new CheckpointReader()

const isLegacy = (bytes: Buffer): boolean => bytes.subarray(0, 32).includes(LEGACY_MAGIC)

export const target: Target = {
  covers: /pytorch\/(?!zip|storage)/,
  words: OPERATIONS,
  seeds() {
    const pickles = fixtures(/\.(pt|pth|bin|tar)$/).map((file) =>
      isLegacy(file) ? file : readArchive(file).find(({ name }) => name.endsWith('/data.pkl')).data,
    )
    return pickles.map((pickle) => Buffer.concat([Buffer.of(255), pickle]))
  },
  mutate(input, random, other) {
    if (random.chance(0.02)) return Buffer.from(input).fill(random.below(KEYS.length + 1), 0, 1)
    return Buffer.concat([input.subarray(0, 1), mutatePickle(input.subarray(1), random, other.subarray(1))])
  },
  expansion: () => reader.weightBytes,
  run(input) {
    const data = input.subarray(1)
    return reader.read(
      isLegacy(data) ? data : writeArchive([{ name: 'a/data.pkl', data }, ...STORAGES]),
      KEYS[input[0]],
    )
  },
  close: () => reader.close(),
}
