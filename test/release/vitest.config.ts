// `.ci/release` runs these, once it has built both sides. They end in .check.ts so that `npm test` passes them over.
import { defineConfig } from 'vitest/config'

export default defineConfig({
  test: {
    include: ['test/release/*.check.ts'],
    // Checks wait on events, so these only bound a hang.
    testTimeout: 120_000,
    hookTimeout: 60_000,
    maxWorkers: 2,
  },
})
