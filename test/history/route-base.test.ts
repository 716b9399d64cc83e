import { expect, test } from 'vitest'
import { ModelHistory } from '../../src/history/store/model-history.js'

test('baseOf is where the route begins, whatever is retained of three versions', () => {
  const bases = new Set()
  for (let kept = 0; kept < 2 ** 12; kept++) {
    const history = new ModelHistory('m', undefined, undefined)
    for (const seq of [1, 2, 3]) {
      const [isRetained, isDelta, hasPayload, hasSnapshot] = [0, 1, 2, 3].map(
        (bit) => (kept >> (4 * seq - 4 + bit)) & 1,
      )
      if (!isRetained) continue
      history.retained.set(`v${seq}`, {
        version: { seq, parent: `v${seq - 1}`, delta: isDelta ? {} : null },
        payload: hasPayload ? () => {} : undefined,
        snapshot: hasSnapshot ? { record: { pieces: [] } } : undefined,
      })
    }
    expect(history.baseOf('v3')).toBe(history.route('v3')?.base)
    bases.add(history.baseOf('v3')?.seq)
  }
  expect(bases).toEqual(new Set([undefined, 1, 2, 3]))
})
