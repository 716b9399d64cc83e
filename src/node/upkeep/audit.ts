import type { Clock } from '../../clock.js'
import { timeSlicer } from '../../weights/pacing.js'
import type { Loaded } from '../replica/holder.js'
import { isAltered } from '../replica/loading.js'
import type { Tasks } from '../runtime/tasks.js'

const EVERY_MS = 60_000
/** Over all the node's models, which are gone through in turn. */
const BYTES_EACH_TIME = 256 * 2 ** 20

interface Audited {
  serving: { readonly sound: Loaded | undefined }
  replica: { mendSoon(): void }
}

/** Looks for live tensors that somebody has written to, a part each minute, and holds up nothing meanwhile. */
export class Audit {
  readonly #clock: Clock
  readonly #tasks: Tasks
  readonly #models: () => Audited[]
  #next = { model: 0, block: 0 }

  constructor(clock: Clock, tasks: Tasks, models: () => Audited[]) {
    this.#clock = clock
    this.#tasks = tasks
    this.#models = models
    tasks.every(
      () => EVERY_MS,
      () => this.#checkSome(),
    )
  }

  async #checkSome(): Promise<void> {
    const breathe = timeSlicer({ clock: this.#clock, signal: this.#tasks.signal })
    const models = this.#models()
    if (this.#next.model >= models.length) this.#next = { model: 0, block: 0 }
    for (let left = BYTES_EACH_TIME; left > 0 && this.#next.model < models.length; await breathe()) {
      const { serving, replica } = models[this.#next.model]
      const current = serving.sound
      const block = current?.source.layout.blocks.at(this.#next.block++)
      const isSuspect = current && block && (await isAltered(current, block))
      // A version that went live just now looks the same, so mending looks again before it acts.
      if (isSuspect && serving.sound === current) replica.mendSoon()
      if (!block || isSuspect) this.#next = { model: this.#next.model + 1, block: 0 }
      left -= block?.length ?? 0
    }
  }
}
