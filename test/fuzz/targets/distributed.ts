// An input is a byte that picks a fixture's data files, one that picks a `--key`, and then a `.metadata` file.
import { readdirSync, readFileSync } from 'node:fs'
import { CheckpointReader } from '../checkpoint-reader.js'
import { mutatePickle, OPERATIONS } from '../mutate-pickle.js'
import type { Target } from '../target.js'

const KEYS = ['.', 'model', 'app.model', 'optimizer']
const FOLDERS = ['fsdp', 'tp-app', 'fsdp-tp-flat', 'distcp-safetensors', 'model-and-ema', 'zstd'].map((name) => {
  const folder = `test/fixtures/distributed/${name}`
  return new Map(readdirSync(folder).map((file) => [file, readFileSync(`${folder}/${file}`)]))
})

const reader = new CheckpointReader()

export const target: Target = {
  covers: /distributed\/(?!file-names|rank-shards|saved)/,
  words: OPERATIONS,
  seeds: () => FOLDERS.map((files, at) => Buffer.concat([Buffer.of(at, 255), files.get('.metadata')])),
  mutate(input, random, other) {
    if (random.chance(0.02)) return Buffer.from(input).fill(random.below(FOLDERS.length), 0, 1)
    if (random.chance(0.02)) return Buffer.from(input).fill(random.below(KEYS.length + 1), 1, 2)
    return Buffer.concat([input.subarray(0, 2), mutatePickle(input.subarray(2), random, other.subarray(2))])
  },
  expansion: () => reader.weightBytes,
  run(input) {
    const dataOf = (name: string): Buffer => FOLDERS[input[0]]?.get(name) ?? Buffer.alloc(0)
    return reader.readDistributed(input.subarray(2), dataOf, KEYS[input[1]])
  },
}
