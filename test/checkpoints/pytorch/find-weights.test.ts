import { expect, test } from 'vitest'
import { loadWeights } from '../../../src/checkpoints/weights-file.js'
import { put, py, scratch, torchZip } from '../samples.js'

const w = py.tensor([4], [1])
const layer = py.dict({ w })

test.each([
  ['usual keys within each other', py.dict({ model: py.dict({ state_dict: layer }) }), undefined, ['w']],
  ['a usual key further down', py.dict({ state: py.dict({ model: layer, ema: py.dict({ e: w }) }) }), undefined, ['w']],
  ['a part named model', py.dict({ state_dict: py.dict({ bias: w, model: layer }) }), undefined, ['bias', 'model.w']],
  ['nested parts', py.dict({ model: py.dict({ a: layer, b: layer }) }), undefined, ['a.w', 'b.w']],
  ['a tuple with an epoch', py.tuple(py.int(3), layer), undefined, ['w']],
  ['a lone tensor', w, undefined, ['0']],
  ['a path of keys', py.dict({ model: layer, ema: py.dict({ 'a.b': py.dict({ e: w }) }) }), 'ema.a.b', ['e']],
  ['the top level', py.dict({ mean: w, net: layer }), '.', ['mean']],
])('finds the weights in %s', async (_, pickle, key, names) => {
  const { tensors } = await loadWeights(put(scratch(), 'a.pt', torchZip(pickle)), { key })
  expect([...tensors.keys()]).toEqual(names)
})
