// What each thread of thread-pool.ts runs.
export { doBatch as default } from '../../weights/patch/batch.js'
