// The options that each public call takes. One that is not known is a problem to report, and no reason to fail.
import { quote, WeightSyncError } from '../../errors.js'
import { nearest } from '../../nearest.js'
import type * as api from '../api.js'
import type { Problems } from '../runtime/problems.js'

const MAX_REPORTED = 100

const namesOf = <T>(all: Record<keyof T, 1>): string[] => Object.keys(all)
const waiting = { signal: 1 } as const
const progress = { ...waiting, onProgress: 1 } as const
const acking = { ...progress, wait: 1, waitFor: 1, timeout: 1 } as const
const casting = { dtype: 1, keepDtype: 1, partial: 1, buffers: 1 } as const

const OPTIONS = {
  createNode: namesOf<api.NodeOptions>({
    ...{ ...waiting, dir: 1, join: 1, joinTimeout: 1, name: 1, channel: 1, models: 1, maxMemory: 1, maxDisk: 1 },
    ...{ maxFrameBytes: 1, maxUploads: 1, maxUploadRate: 1, lockTimeout: 1, sharedMemory: 1, threads: 1 },
    ...{ archive: 1, archiveTimeout: 1 },
    ...{ via: 1, ephemeral: 1, mirror: 1, listen: 1, announce: 1, mdns: 1, privateKey: 1, proxy: 1, tls: 1 },
  }),
  publish: namesOf<api.PublishOptions>({
    ...{ ...acking, ...casting, step: 1, metadata: 1, files: 1, keepFiles: 1, expect: 1, base: 1 },
    ...{ newLayout: 1, ignore: 1, allowNonFinite: 1, maxLag: 1, resumes: 1 },
  }),
  rollback: Object.keys({ ...acking, expect: 1 }),
  promote: namesOf<api.PromoteOptions>({ ...acking, at: 1 }),
  contribute: namesOf<api.ContributeOptions>({
    ...progress,
    ...casting,
    base: 1,
    samples: 1,
    metrics: 1,
    wait: 1,
    timeout: 1,
  }),
  follow: namesOf<api.FollowOptions>({ ...waiting, onVersion: 1, partial: 1, keepLocal: 1 }),
  updates: Object.keys(waiting),
  waitFor: Object.keys(waiting),
  copyTo: Object.keys({ ...waiting, keepLocal: 1 }),
  checkout: Object.keys(progress),
  log: ['limit'],
  invite: ['role', 'expires'],
  gc: ['dryRun', 'target'],
}

/** Words that are no slip of the hand, and what they mean here. */
const MEANINGS = new Map(
  Object.entries({
    ticket: 'join',
    invite: 'join',
    bootstrap: 'via',
    peers: 'via',
    path: 'dir',
    folder: 'dir',
    datadir: 'dir',
    directory: 'dir',
    port: 'listen',
    key: 'privateKey',
    version: 'at',
    numsamples: 'samples',
    expiresin: 'expires',
    ttl: 'expires',
  }),
)

export type CheckedCall = keyof typeof OPTIONS

/** Reports each option that a call does not know, once. */
export class OptionCheck {
  readonly #problems: Problems
  readonly #reported = new Set<string>()

  constructor(problems: Problems) {
    this.#problems = problems
  }

  check(call: CheckedCall, given: object | undefined): api.Problem[] {
    const known = OPTIONS[call]
    return Object.keys(given ?? {}).flatMap((name) => {
      if (known.includes(name) || this.#reported.has(`${call} ${name}`) || this.#reported.size >= MAX_REPORTED)
        return []
      this.#reported.add(`${call} ${name}`)
      const plain = name.replace(/[_-]/g, '')
      const meant = known.find((each) => each === MEANINGS.get(plain.toLowerCase())) ?? nearest(plain, known)
      const remedy = meant ? `Did you mean \`${meant}\`?` : `It takes ${known.join(', ')}.`
      return this.#problems.report(
        new WeightSyncError('bad_argument', `\`${call}\` has no option ${quote(name)}, and has ignored it. ${remedy}`),
      )
    })
  }
}
