import { expect, test } from 'vitest'
import { differences, startFacts } from '../../src/daemon/sinks/engines/start-files.js'

const factsOf = (files) =>
  startFacts(
    new Map(
      Object.entries(files).map(([name, it]) => [name, Buffer.from(typeof it === 'string' ? it : JSON.stringify(it))]),
    ),
  )
const between = (start, next) => differences(factsOf(next), [factsOf(start)])

/** One model, as Transformers 4 and 5 save it, and as a trainer then leaves its special tokens. */
const OLD = {
  'config.json': {
    transformers_version: '4.42.3',
    torch_dtype: 'bfloat16',
    rope_theta: 100000,
    rope_scaling: { type: 'linear', factor: 2 },
    eos_token_id: 2,
    limit: [0, 'Infinity'],
  },
  'generation_config.json': { _from_model_config: true, eos_token_id: [2, 0], transformers_version: '4.42.3' },
  'tokenizer.json': { model: { vocab: { a: 0, b: 1 }, merges: ['a b'] }, added_tokens: [{ id: 2, content: '</s>' }] },
  'tokenizer_config.json': { chat_template: '{{ x }}\n', eos_token: { content: '</s>' }, add_bos_token: false },
}
const NEW = {
  'config.json': {
    transformers_version: '5.1.0',
    dtype: 'float32',
    head_dim: 64,
    rope_parameters: { rope_type: 'linear', factor: 2, rope_theta: 100000 },
    eos_token_id: 0,
    pad_token_id: 2,
    limit: [0, { __float__: 'Infinity' }],
  },
  'generation_config.json': { eos_token_id: [0, 2], pad_token_id: 2 },
  'tokenizer.json': {
    model: { type: 'BPE', vocab: { b: 1, a: 0, '</s>': 2 }, merges: [['a', 'b']] },
    post_processor: { type: 'TemplateProcessing' },
    truncation: { max_length: 8 },
  },
  'tokenizer_config.json': { eos_token: '</s>', padding_side: 'left' },
  'chat_template.jinja': '{{ x }}',
}
const changed = (files, name, more) => ({ ...files, [name]: { ...files[name], ...more } })

test('files that were only saved again do not differ, nor does one that a version leaves out', () => {
  expect([between(OLD, NEW), between(NEW, OLD), between(OLD, {})]).toEqual([[], [], []])
  expect(between(OLD, { 'config.json': NEW['config.json'] })).toEqual([])
})

test.each([
  ['config.json', { rope_parameters: { rope_theta: 100000 } }, 'config.json (rope_type)'],
  ['config.json', { quantization_config: { quant_method: 'fp8' } }, 'config.json (quantization_config.quant_method)'],
  ['generation_config.json', { top_p: 0.9 }, 'generation_config.json (top_p)'],
  ['generation_config.json', { eos_token_id: 0 }, 'eos_token_id'],
  ['tokenizer.json', { added_tokens: [{ id: 3, content: '<tool>' }] }, 'tokenizer'],
  ['tokenizer_config.json', { eos_token: 'b' }, 'tokenizer_config.json (eos_token)'],
])('a change to %s is named, whichever release saved it: %j', (name, more, named) => {
  expect(between(OLD, changed(NEW, name, more))).toEqual([named])
})

test('what another release may have added is still compared with the loaded version', () => {
  const known = [factsOf(NEW), factsOf(OLD)]
  const next = changed(changed(NEW, 'config.json', { head_dim: 32, window: 4 }), 'tokenizer.json', { normalizer: {} })
  expect(differences(factsOf(next), known)).toEqual(['config.json (head_dim, window)', 'tokenizer'])
})

test('a file that is not what its name says is compared by its text', () => {
  for (const name of ['config.json', 'tokenizer.json'])
    for (const text of ['{', '[]', '{"model": {"vocab": {"a": -1}, "merges": 3}, "eos_token_id": {}}']) {
      expect(between({ [name]: text }, { [name]: text })).toEqual([])
      expect(between({ [name]: '<html>' }, { [name]: text })).not.toEqual([])
    }
})
