import { PerformanceObserver } from 'node:perf_hooks'
import { getHeapStatistics, setFlagsFromString } from 'node:v8'

const SMALL_BYTES = 72 * 2 ** 20
const GROWTH_PERCENT = { small: 200, large: 30 }

/**
 * Sets how far the process's heap grows between full collections. Left to V8, a small heap is collected for every
 * 10 MiB of new buffers, and a large one grows to several times what is live.
 */
export function steadyHeap(): void {
  let percent = 0
  const adjust = (): void => {
    const wanted = GROWTH_PERCENT[getHeapStatistics().used_heap_size < SMALL_BYTES ? 'small' : 'large']
    if (wanted !== percent) setFlagsFromString(`--heap-growing-percent=${wanted}`)
    percent = wanted
  }
  adjust()
  new PerformanceObserver(adjust).observe({ entryTypes: ['gc'] })
}
