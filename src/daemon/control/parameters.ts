// What each route takes. Ranges that only the node can judge are left to it.
import { z } from 'zod'
import { parseStep } from '../../checkpoints/checkpoint.js'
import { MAX_TIMER_MS } from '../setup/units.js'

const flag = z.stringbool({ error: 'it must be true or false' }).optional()
const number = z
  .string()
  .trim()
  .min(1)
  .transform(Number)
  .pipe(z.number({ error: 'it must be a number' }))
const list = z.union([z.string().transform((item) => [item]), z.array(z.string())])
const timeout = z.number().min(0).max(MAX_TIMER_MS)
const role = z.enum(['reader', 'learner', 'writer']).optional()
const version = z.union([z.string().min(1), z.int().min(0)], { error: 'it must be a seq, an id or a pin' })
const fullId = z.string().regex(/^[0-9a-f]{64}$/, { error: 'it must be the full id of a version' })
const dtype = z
  .string()
  .toUpperCase()
  .pipe(z.enum(['BF16', 'F16', 'F32']))
  .optional()
const step = z
  .string()
  .transform(parseStep)
  .pipe(z.bigint({ error: 'it must be a whole number below 2^64' }))
const waitFor = list.transform((items) => (items.length === 1 && /^\d+$/.test(items[0]) ? Number(items[0]) : items))
/** Each is NAME=NUMBER. */
const metrics = list
  .transform((pairs) => pairs.map((pair) => [pair.replace(/=[^=]*$/, ''), /=([^=]+)$/.exec(pair)?.[1]]))
  .pipe(z.array(z.tuple([z.string(), z.string({ error: 'it must be NAME=NUMBER' }).transform(Number)])))
  .transform((pairs) => Object.fromEntries(pairs))
const waiting = { wait: flag, timeout: number.pipe(timeout).optional() }
const upload = {
  ...waiting,
  dtype,
  keepDtype: list.optional(),
  partial: flag,
  since: fullId.optional(),
  parts: z
    .never({
      error: 'list all tensors first, in safetensors or a patch stream. If this is the Python client, upgrade it',
    })
    .optional(),
}
const download = { at: version.optional(), since: z.string().optional(), tree: flag }

export const QUERIES = {
  none: z.strictObject({}),
  push: z.strictObject({ address: z.string() }),
  wait: z.strictObject({ version, timeout: waiting.timeout }),
  log: z.strictObject({ limit: number.pipe(z.int().min(1)).optional() }),
  lag: z.strictObject({ seq: number.pipe(z.int().min(0)).default(0), id: z.string().default('') }),
  staleness: z
    .strictObject({ version, seq: number.pipe(z.int().min(1)).optional() })
    .refine((given) => !given.seq || fullId.safeParse(given.version).success, {
      path: ['version'],
      error: 'with `seq`, it must be a full id',
    }),
  layout: z.strictObject({ at: version.optional() }),
  weights: z.strictObject({ ...download, files: flag }),
  patches: z.strictObject({ ...download, whole: list.pipe(z.array(number.pipe(z.int().min(0)))).optional() }),
  file: z.strictObject({ at: version.optional(), name: z.string() }),
  changes: z.strictObject(download),
  publish: z.strictObject({
    ...upload,
    waitFor: waitFor.optional(),
    step: step.optional(),
    expect: version.optional(),
    resumes: version.optional(),
    maxLag: number.optional(),
    base: z.string().min(1).optional(),
    newLayout: flag,
    ignore: list.optional(),
    keepFiles: flag,
    allowNonFinite: flag,
  }),
  contribute: z.strictObject({
    ...upload,
    base: version,
    samples: z.string().transform(Number).optional(),
    metrics: metrics.optional(),
  }),
}

const acks = {
  wait: z.boolean().optional(),
  waitFor: z.union([z.int().min(0), z.array(z.string())]).optional(),
  timeout: timeout.optional(),
}

export const BODIES = {
  tickets: z.strictObject({ role, expires: z.union([z.number(), z.literal('never')]).optional() }),
  allow: z.strictObject({ peer: z.string(), role }),
  revoke: z.strictObject({ target: z.string() }),
  forget: z.union([z.strictObject({ peer: z.string() }), z.strictObject({ offline: z.number().min(0) })]),
  gc: z.strictObject({ dryRun: z.boolean().optional(), target: z.number().min(0).optional() }),
  holds: z.object({ seq: z.int().min(0), id: z.string() }),
  pin: z.strictObject({ version }),
  rollback: z.strictObject({ ...acks, version, expect: version.optional() }),
  promotion: z.strictObject({ ...acks, at: version.optional() }),
  policy: z
    .strictObject({
      quorum: z.number().nullable(),
      deadline: z.number(),
      strategy: z.enum(['contributor-mean', 'fedavg', 'median', 'trimmed-mean']),
      trim: z.number(),
      maxStaleness: z.number(),
      maxNorm: z.number().nullable(),
      exclude: z.array(z.string()),
      writers: z.array(z.string()),
      takeover: z.number(),
      minimum: z.number(),
      grace: z.number(),
      staleWeight: z.number(),
      topK: z.number().nullable(),
      topKDecay: z.number(),
      outerLr: z.number(),
      outerMomentum: z.number(),
      outerWarmup: z.number(),
      buffers: z.array(z.string()),
    })
    .partial(),
}
