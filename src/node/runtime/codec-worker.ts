// What each thread of thread-pool.ts runs.
import { type BatchReply, type BatchRequest, doBatch } from '../../weights/patch/batch.js'
import { readRange } from './read-range.js'

export default (request: BatchRequest): BatchReply => doBatch(request, readRange)
