// What a config says of a model's size, against the tensors that are there.
import { quote } from '../../errors.js'
import { formatShape, type TensorSpec } from '../../weights/tensors/layout.js'
import { isRecord } from '../json-text.js'

const EMBEDDING = /(^|\.)(embed_tokens|tok_embeddings|wte|word_embeddings|embed_in)\.weight$/
const NORM = /(norm|\bln_).*\.weight$/i
const LAYER = /^(?:model\.|transformer\.)?(?:layers|h)\.(\d+)\./

/** Says how the tensors fall short. With `isSliced`, nothing but the config knows their whole shapes. */
export function shortfall(given: unknown, tensors: readonly TensorSpec[], isSliced: boolean): string | undefined {
  if (!isRecord(given)) return undefined
  const config = isRecord(given.text_config) ? given.text_config : given
  // Quantised weights are packed, and have other shapes.
  const plain = tensors.filter(({ dtype }) => /^B?F(16|32|64)$/.test(dtype))
  const sizes: [key: string, names: RegExp, axis: number][] = [
    ['vocab_size', EMBEDDING, 0],
    ['hidden_size', isSliced ? NORM : /^model\.norm\.weight$/, 0],
    ['dim', /^tok_embeddings\.weight$/, 1],
    ['intermediate_size', /^(model\.)?layers\.\d+\.mlp\.up_proj\.weight$/, 0],
  ]
  for (const [key, names, axis] of sizes) {
    const [size, found] = [Number(config[key]), plain.filter(({ name }) => names.test(name))]
    if (found.length > 0 && found.every(({ shape }) => shape[axis] < size))
      return `${key} is ${size}, but ${quote(found[0].name)} has the shape ${formatShape(found[0].shape)}`
  }
  const isNameless = isSliced && !tensors.some(({ name }) => NORM.test(name))
  for (const key of isNameless ? ['vocab_size', 'hidden_size', 'intermediate_size', 'n_embd', 'd_model', 'dim'] : [])
    if (tensors.every(({ shape }) => shape.every((size) => size < Number(config[key]))))
      return `${key} is ${config[key]}, but no tensor is that large`
  const depth = Number(config.num_layers ?? config.num_hidden_layers ?? config.n_layers ?? config.n_layer)
  const layers = new Set(tensors.flatMap(({ name }) => LAYER.exec(name)?.[1] ?? [])).size
  // Some models run their layers more than once, and count each run.
  const isLooped = Object.keys(config).some((key) => /recur|loop|cycle|repeat/.test(key))
  return layers > 0 && layers < depth && !isLooped
    ? `there are ${depth} layers, but the weights have ${layers}`
    : undefined
}
