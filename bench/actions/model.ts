// A Llama's tensors in bf16, of any size, made from a seed. It moves step by step, and one checkpoint file follows it.
import { mkdtempSync, rmSync, writeFileSync } from 'node:fs'
import { join } from 'node:path'
import { crc32 } from 'node:zlib'
import { openCheckpoint } from '../../src/checkpoints/open.js'
import { encodeSafetensorsHeader } from '../../src/checkpoints/safetensors-header.js'
import { Layout, type TensorSpec, tensorBytes } from '../../src/weights/tensors/layout.js'
import { CHANGED_SHARE } from '../speed/generated.js'

let state = 0x2545f491

/** xorshift32 */
function next(from: number): number {
  const a = from ^ (from << 13)
  const b = a ^ (a >>> 17)
  return b ^ (b << 5)
}

function uniform(): number {
  state = next(state)
  return ((state >>> 0) + 0.5) / 2 ** 32
}

/** 65,536 draws of a normal distribution, as bf16. */
function normals(mean: number, deviation: number): Uint16Array {
  const draw = (): number => mean + deviation * Math.sqrt(-2 * Math.log(uniform())) * Math.cos(2 * Math.PI * uniform())
  const words = new Uint32Array(Float32Array.from({ length: 2 ** 16 }, draw).buffer)
  return Uint16Array.from(words, (word) => (word + 0x8000) >>> 16)
}

/** The proportions of Llama 3.2 1B. The embedding takes what the layers leave of `bytes`. */
function llama(bytes: number): TensorSpec[] {
  const width = 32 * Math.max(1, Math.floor(64 * Math.sqrt(bytes / 2.47e9)))
  const shapes = {
    input_layernorm: [width],
    'self_attn.q_proj': [width, width],
    'self_attn.k_proj': [width / 4, width],
    'self_attn.v_proj': [width / 4, width],
    'self_attn.o_proj': [width, width],
    post_attention_layernorm: [width],
    'mlp.gate_proj': [4 * width, width],
    'mlp.up_proj': [4 * width, width],
    'mlp.down_proj': [width, 4 * width],
  }
  const spec = (name: string, shape: number[]): TensorSpec => ({ name: `model.${name}.weight`, dtype: 'BF16', shape })
  const layers = Array.from({ length: 16 }, (_, layer) =>
    Object.entries(shapes).map(([name, shape]) => spec(`layers.${layer}.${name}`, shape)),
  ).flat()
  const left = layers.reduce((rest, each) => rest - tensorBytes(each), bytes)
  return [spec('embed_tokens', [Math.floor(left / 2 / width) - 1, width]), ...layers, spec('norm', [width])]
}

export class Model {
  /** In memory, as a checkpoint that was just saved is, so that writing it disturbs no timing of the disk. */
  readonly folder = mkdtempSync('/dev/shm/weightsync-bench-')
  readonly file = join(this.folder, 'model.safetensors')
  readonly bytes: Buffer
  /** Of the tensors' bytes, in their order. */
  crc = 0
  readonly #layout: Layout
  readonly #header: Uint8Array
  #lastSeed = 0

  constructor(size: number) {
    process.on('exit', this.remove)
    const specs = llama(size)
    const { bytes, dataBytes } = encodeSafetensorsHeader(specs)
    this.#layout = new Layout(specs)
    this.#header = bytes
    this.bytes = Buffer.alloc(dataBytes)
    const [gains, ...matrices] = [normals(1, 0.1), normals(0, 0.013), normals(0, 0.02), normals(0, 0.035)]
    const pairs = new Int32Array(this.bytes.buffer)
    let [at, random] = [0, state]
    for (const [index, spec] of specs.entries()) {
      const values = spec.shape.length === 1 ? gains : matrices[index % matrices.length]
      for (const end = at + tensorBytes(spec) / 4; at < end; at++) {
        random = next(random)
        pairs[at] = values[random & 0xffff] | (values[random >>> 16] << 16)
      }
    }
    this.#save()
  }

  /** Moves a random few of the elements by one unit. */
  sparseStep(): void {
    this.#lastSeed = this.#newSeed()
    this.undo()
  }

  /** Takes back the last sparse step. */
  undo(): void {
    this.#flip(this.#lastSeed, 0)
    this.#save()
  }

  /** Moves three elements in four, by up to three units. */
  denseStep(): void {
    const pairs = new Int32Array(this.bytes.buffer)
    for (let at = 0, random = this.#newSeed(); at < pairs.length; at++) {
      random = next(random)
      pairs[at] += (random & 0x30003) - ((random >>> 8) & 0x30003)
    }
    this.#save()
  }

  /** The files of two sparse steps that share no element. The model takes both, as their merge must. */
  twoSteps(): string[] {
    const seed = this.#newSeed()
    const files = [0, 1].map((parity) => {
      const file = join(this.folder, `learner-${parity}.safetensors`)
      this.#flip(seed, parity)
      this.#write(file)
      this.#flip(seed, parity)
      return file
    })
    for (const parity of [0, 1]) this.#flip(seed, parity)
    this.#save()
    return files
  }

  /** The `crc` of a checkpoint file or folder of this model. */
  async crcOf(path: string): Promise<number> {
    const checkpoint = await openCheckpoint(path)
    let crc = 0
    for (const { tensor, offset, length } of this.#layout.spans)
      crc = crc32(await checkpoint.read(tensor.name, offset, length), crc)
    await checkpoint.close()
    return crc
  }

  readonly remove = (): void => rmSync(this.folder, { recursive: true, force: true })

  #newSeed(): number {
    return Math.ceil(uniform() * 2 ** 30)
  }

  /** Its own inverse. It takes only elements at even places, or only those at odd ones. */
  #flip(seed: number, parity: number): void {
    const elements = new Uint16Array(this.bytes.buffer)
    for (let at = parity, random = seed; at < elements.length; ) {
      elements[at] ^= 1
      random = next(random)
      at += 2 * Math.ceil(-Math.log(((random >>> 0) + 0.5) / 2 ** 32) / CHANGED_SHARE / 2)
    }
  }

  #write(file: string): void {
    writeFileSync(file, this.#header)
    writeFileSync(file, this.bytes, { flag: 'a' })
  }

  #save(): void {
    this.#write(this.file)
    this.crc = crc32(this.bytes)
  }
}
