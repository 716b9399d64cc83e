import { Random } from '../../scripts/testnet/random.js'
import { mutateBytes, span } from './mutate-bytes.js'
import type { Target } from './target.js'
import type { Trial } from './trial.js'

const MAX_INPUT_BYTES = 512 * 1024
/** Messages that repeat a part of the input could otherwise fill the corpus. */
const MAX_OUTCOMES = 1500

export interface Fault {
  input: Buffer
  description: string
}

interface Kept {
  input: Buffer
  /** Milliseconds, on it and on its mutants. */
  spent: number
}

interface Options {
  seed: number
  attempt(target: Target, input: Buffer): Promise<Trial>
  /** Whether the last attempt reached something new. */
  advanced?(): boolean
}

/** Mutates a corpus, and adds to it each mutant that does something new. With no clock in `attempt`, it is repeatable. */
export class Fuzzer {
  executions = 0
  /** The executions that ended in a result, not an error. */
  results = 0
  /** The first of each kind. */
  readonly faults = new Map<string, Fault>()
  readonly corpus: Kept[] = []
  readonly outcomes = new Set<string>()
  readonly #accepted: Kept[] = []
  readonly #target: Target
  readonly #options: Options
  readonly #random: Random

  constructor(target: Target, options: Options) {
    this.#target = target
    this.#options = options
    this.#random = new Random(options.seed)
  }

  async start(): Promise<void> {
    for (const seed of await this.#target.seeds()) await this.#try(Buffer.from(seed), true)
  }

  async step(): Promise<void> {
    const random = this.#random
    // Most of a corpus is refused, and so are nearly all mutants of that part.
    const pool = this.#accepted.length > 0 && random.chance(0.7) ? this.#accepted : this.corpus
    // Inputs share the time evenly, so that a few slow ones cannot take it all.
    const parent = Array.from({ length: 4 }, () => random.pick(pool)).reduce((a, b) => (b.spent < a.spent ? b : a))
    let input = parent.input
    for (let left = random.chance(0.6) ? 1 : span(random, 6); left > 0; left--) input = await this.#mutate(input)
    try {
      if (random.chance(0.8)) this.#target.repair?.(input)
    } catch {
      // A mutant that is beyond repair runs as it is.
    }
    parent.spent += 0.05 + (await this.#try(input))
  }

  async #mutate(input: Buffer): Promise<Buffer> {
    const [random, target] = [this.#random, this.#target]
    const other = random.pick(this.corpus).input
    let mutant: Uint8Array | undefined
    try {
      if (random.chance(0.6)) mutant = await target.mutate?.(input, random, other)
    } catch {
      // An input that has lost its structure can still be changed as bytes.
    }
    return Buffer.from((mutant ?? mutateBytes(input, random, other, target.words)).subarray(0, MAX_INPUT_BYTES))
  }

  async #try(input: Buffer, keep = false): Promise<number> {
    const { outcome, fault, milliseconds } = await this.#options.attempt(this.#target, input)
    this.executions++
    const accepted = outcome.startsWith('result')
    if (accepted) this.results++
    const advanced = this.#options.advanced?.()
    const novel = this.outcomes.size < MAX_OUTCOMES && !this.outcomes.has(outcome)
    if (novel) this.outcomes.add(outcome)
    if (fault && !this.faults.has(outcome)) this.faults.set(outcome, { input, description: fault })
    if (keep || (!fault && (advanced || novel))) {
      const kept = { input, spent: milliseconds }
      this.corpus.push(kept)
      if (accepted) this.#accepted.push(kept)
    }
    return milliseconds
  }
}
