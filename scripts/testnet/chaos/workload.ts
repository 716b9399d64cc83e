// The writers and readers of a chaos run. They judge nothing, and record everything.
import { setTimeout as sleep } from 'node:timers/promises'
import { withVersion } from '../../../src/cli/weights-input.js'
import { toWeightSyncError } from '../../../src/errors.js'
import { encodeCheckpoint } from '../../../src/framing/spfc-codec.js'
import type { NodeStatus } from '../../../src/node/api.js'
import { sourceOfTensors, type Tensors } from '../../../src/weights/tensors/tensors.js'
import { MODEL } from '../daemon.js'
import { fingerprintOf } from '../fingerprint.js'
import type { Mesh } from '../mesh.js'
import { Random } from '../random.js'
import { type Event, type History, seen } from './history.js'
import { WRITERS } from './schedule.js'

/** Over the longest pause, and the time that a push waits for its ack. */
const ANSWER_MS = 180_000
const WRITE_GAP_MS = [200, 900] as const
const READ_GAP_MS = [200, 600] as const
/** With the other tensors, three pieces. */
const WEIGHT_SHAPE = [1100, 1024]

type Outcome = Omit<Extract<Event, { type: 'outcome' }>, 'type' | 'node' | 'step'>

/** The same for both writers. Its NaN payloads and -0 would not survive a trip through a float. */
function firstWeights(): Tensors {
  const random = new Random(0)
  const weight = new Uint16Array(WEIGHT_SHAPE[0] * WEIGHT_SHAPE[1]).map(() => 0x3c00 + (random.word() & 0x81ff))
  const odd = Uint32Array.of(0x7fa00001, 0xffc12345, 0x80000000, 0x7f800000)
  return new Map([
    ['odd', { dtype: 'F32', shape: [4], data: new Float32Array(odd.buffer) }],
    ['weight', { dtype: 'BF16', shape: WEIGHT_SHAPE, data: weight }],
    ['empty', { dtype: 'F16', shape: [0, 3], data: new Uint16Array(0) }],
    ['step', { dtype: 'I64', shape: [], data: new BigInt64Array(1) }],
  ])
}

/** Changes every block, so that a mix of two versions cannot pass for either. One change in five is dense. */
function change(tensors: Tensors, step: number, random: Random): void {
  const data = <T>(name: string): T => tensors.get(name)?.data as T
  const weight = data<Uint16Array>('weight')
  const stride = random.chance(0.2) ? 1 : 100
  for (let at = random.below(stride); at < weight.length; at += stride) weight[at] ^= random.word() & 0x0f
  new Uint32Array(data<Float32Array>('odd').buffer)[0] = 0x7fa00001 + step
  data<BigInt64Array>('step')[0] = BigInt(step)
}

export class Workload {
  readonly #mesh: Mesh
  readonly #history: History
  readonly #weights = WRITERS.map(firstWeights)
  #steps = 0
  #stopped = false

  constructor(mesh: Mesh, history: History) {
    this.#mesh = mesh
    this.#history = history
  }

  /** Resolves after `stop`, once every call has ended. */
  async run(random: Random): Promise<void> {
    const { daemons, signal } = this.#mesh
    const repeat = async (node: number, gap: readonly [number, number], work: (random: Random) => Promise<void>) => {
      const own = random.fork()
      while (!this.#stopped) {
        if (daemons[node].state === 'up') await work(own)
        await sleep(own.between(...gap), undefined, { signal })
      }
    }
    const ways = ['publish', 'publish', 'publish', 'publish', 'push', 'damaged'] as const
    const pushes: Promise<void>[] = []
    const write = async (node: number, own: Random): Promise<void> => {
      const how = own.pick(ways)
      const { answered } = await this.write(node, how, own)
      // A push across a silent link waits for long, and the writer should go on publishing meanwhile.
      if (how === 'publish') await answered
      else pushes.push(answered)
    }
    await Promise.all([
      ...WRITERS.map((node) => repeat(node, WRITE_GAP_MS, (own) => write(node, own))),
      ...daemons.map((_, node) => repeat(node, READ_GAP_MS, () => this.read(node))),
    ])
    await Promise.all(pushes)
  }

  stop(): void {
    this.#stopped = true
  }

  /** A push goes to the other writer. After a publish, wait for `answered` before this node writes again. */
  async write(node: number, how: 'publish' | 'push' | 'damaged', random: Random): Promise<{ answered: Promise<void> }> {
    const { daemons, signal } = this.#mesh
    const step = ++this.#steps
    const tensors = this.#weights[node]
    change(tensors, step, random)
    const source = sourceOfTensors(tensors)
    const signer = daemons[how === 'publish' ? node : 1 - node]
    const fingerprint = await fingerprintOf(source, signal)
    this.#history.add({ type: 'attempt', node, step, how, signer: signer.peer, fingerprint })

    const send = async (): Promise<Outcome> => {
      if (how === 'publish') {
        const { seq, id } = await signer.publish(source, { step: BigInt(step) }, { allowNonFinite: true })
        return { code: 'applied', refused: false, version: { seq, id } }
      }
      const payload = encodeCheckpoint({ model: MODEL, step, tensors })
      if (how === 'damaged') payload[random.below(payload.length / 2) + (payload.length >> 2)] ^= 1
      const { code, applied, error, version } = await daemons[node].push(signer, payload)
      if (applied) return { code, refused: false, version: version ?? undefined }
      return { code, refused: code !== 'pending', message: error ?? undefined }
    }
    const failed = (cause: unknown): Outcome => {
      const { code, message } = toWeightSyncError(cause)
      return { code, message, refused: how === 'publish' && code !== 'no_daemon' && code !== 'pending' }
    }
    const hung = sleep<Outcome>(ANSWER_MS, { code: 'hung', refused: false }, { ref: false })
    const outcome = Promise.race([send().catch(failed), hung])
    return { answered: outcome.then((ended) => this.#history.add({ type: 'outcome', node, step, ...ended })) }
  }

  /** Downloads the whole live version, and notes what the node says that it uses. */
  async read(node: number): Promise<void> {
    const daemon = this.#mesh.daemons[node]
    const signal = AbortSignal.any([this.#mesh.signal, AbortSignal.timeout(ANSWER_MS)])
    this.#history.add({ type: 'reading', node })
    try {
      await withVersion({ ...daemon.context, signal }, MODEL, {}, async ({ source, version }) => {
        const fingerprint = await fingerprintOf(source, signal)
        this.#history.add({ type: 'read', node, version: seen(version), fingerprint })
      })
      const status = await daemon.call<NodeStatus>('GET status')
      for (const what of ['memory', 'disk'] as const) {
        const { used, budget } = status[what]
        this.#history.add({ type: 'usage', node, what, used, budget })
      }
    } catch (cause) {
      const { code, message } = toWeightSyncError(cause)
      this.#history.add({ type: 'unread', node, code, message })
    }
  }
}
