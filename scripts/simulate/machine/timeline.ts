import { nextTick } from 'node:process'
import { setImmediate } from 'node:timers/promises'

/** Now and then the real event loop gets a turn, for the collector and for rejections that nobody handled. */
const EVENTS_PER_TURN = 1024

interface Event {
  at: number
  order: number
  action: (() => void) | undefined
}

const isBefore = (a: Event, b: Event): boolean => a.at < b.at || (a.at === b.at && a.order < b.order)

/** Simulated time, in milliseconds. One event runs at a time, and every promise that it wakes runs before the next. */
export class Timeline {
  now = 0
  /** How many have run. */
  events = 0
  readonly #heap: Event[] = []
  #scheduled = 0

  /** Returns what cancels it. Events of one moment keep their order. */
  at(time: number, action: () => void): () => void {
    const heap = this.#heap
    const event: Event = { at: Math.max(time, this.now), order: this.#scheduled++, action }
    let place = heap.length
    for (let above = (place - 1) >> 1; place > 0 && isBefore(event, heap[above]); above = (place - 1) >> 1) {
      heap[place] = heap[above]
      place = above
    }
    heap[place] = event
    return () => {
      event.action = undefined
    }
  }

  sleep(ms: number): Promise<void> {
    return new Promise((resolve) => this.at(this.now + ms, resolve))
  }

  /** Runs events until `isDone`, or until there are none. */
  async run(isDone: () => boolean): Promise<void> {
    for (;;) {
      // A tick that is asked for within a promise job runs once no such job is left.
      await (++this.events % EVENTS_PER_TURN === 0 ? setImmediate() : new Promise((resolve) => nextTick(resolve)))
      let event = isDone() ? undefined : this.#take()
      while (event && !event.action) event = this.#take()
      if (!event) return setImmediate()
      this.now = event.at
      event.action?.()
    }
  }

  #take(): Event | undefined {
    const heap = this.#heap
    const [first] = heap
    const last = heap.pop()
    if (!last || last === first) return first
    let place = 0
    for (let below = 1; below < heap.length; below = 2 * place + 1) {
      if (below + 1 < heap.length && isBefore(heap[below + 1], heap[below])) below++
      if (!isBefore(heap[below], last)) break
      heap[place] = heap[below]
      place = below
    }
    heap[place] = last
    return first
  }
}
