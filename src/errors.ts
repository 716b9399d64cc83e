/** Every cause of failure, by its stable code, and whether the same call may succeed later unchanged. */
const RETRYABLE = {
  // Frames and payloads
  bad_magic: false,
  unsupported_version: false,
  truncated: false,
  malformed: false,
  too_large: false,
  unknown_frame: false,
  // Weights
  bad_tensor: false,
  layout_mismatch: false,
  shape_mismatch: false,
  wrong_base: false,
  non_finite: false,
  checksum_mismatch: false,
  // Checkpoint files
  bad_checkpoint: false,
  unsupported_checkpoint: false,
  lossy_write: false,
  // Records and membership
  bad_record: false,
  bad_signature: false,
  bad_hash: false,
  bad_ticket: false,
  ticket_expired: false,
  wrong_mesh: false,
  not_a_member: false,
  revoked: false,
  forbidden: false,
  cannot_sign: false,
  key_in_use: false,
  // History and the store
  not_found: false,
  gone: false,
  head_moved: false,
  released: false,
  not_in_memory: false,
  damaged: true,
  disk_full: true,
  over_budget: true,
  io_error: false,
  folder_in_use: true,
  bad_folder: false,
  future_format: false,
  bad_attestation: false,
  // Rounds
  stale_base: false,
  norm_exceeded: false,
  bad_samples: false,
  already_contributed: false,
  queue_full: true,
  // Time and the network
  pending: true,
  not_serving: true,
  busy: true,
  timeout: true,
  stalled: true,
  unreachable: true,
  unavailable: true,
  cannot_listen: true,
  no_daemon: true,
  stopped: true,
  aborted: true,
  // The caller, and ourselves
  bad_argument: false,
  internal: false,
  broken_invariant: false,
} as const

export type ErrorCode = keyof typeof RETRYABLE

export const ERROR_CODES = Object.keys(RETRYABLE) as ErrorCode[]

export function isErrorCode(code: unknown): code is ErrorCode {
  return typeof code === 'string' && Object.hasOwn(RETRYABLE, code)
}

/** The message names the cause and the remedy. Programs should match on `code`. */
export class WeightSyncError extends Error {
  override readonly name = 'WeightSyncError'
  readonly code: ErrorCode
  readonly retryable: boolean
  /** Facts for programs, as plain JSON: the head after `stale_base`, the laggards after `timeout`. */
  readonly details: Record<string, unknown>

  constructor(code: ErrorCode, message: string, options: { cause?: unknown; details?: Record<string, unknown> } = {}) {
    super(message, options.cause === undefined ? undefined : { cause: options.cause })
    this.code = code
    this.retryable = RETRYABLE[code]
    this.details = options.details ?? {}
  }
}

export function hasCode(error: unknown, ...codes: ErrorCode[]): error is WeightSyncError {
  return error instanceof WeightSyncError && codes.includes(error.code)
}

/** For what the code relies on, and no input can make false. The model that it concerns is stopped. */
export function invariant(isTrue: unknown, claim: string): asserts isTrue {
  if (isTrue) return
  throw new WeightSyncError(
    'broken_invariant',
    `weightsync has a bug: it relies on this, which is not so: ${claim}. The model is stopped, and nothing was signed. Restart the node, and please report it.`,
  )
}

/** Gives any thrown value a code. What is not recognised gets `fallback`. */
export function toWeightSyncError(error: unknown, fallback: ErrorCode = 'internal'): WeightSyncError {
  if (error instanceof WeightSyncError) return error
  const { name, code, syscall } = (error ?? {}) as NodeJS.ErrnoException
  const message = error instanceof Error ? error.message : String(error)
  const options = { cause: error }
  if (code === 'ENOSPC' || code === 'EDQUOT') {
    return new WeightSyncError('disk_full', `The disk is full (${message}). Free some space and try again.`, options)
  }
  if (name === 'TimeoutError') return new WeightSyncError('timeout', message, options)
  if (name === 'AbortError') return new WeightSyncError('aborted', message, options)
  return new WeightSyncError(syscall !== undefined && fallback === 'internal' ? 'io_error' : fallback, message, options)
}

/** Makes text from a user, a file or a peer safe for a terminal or a log line, by escaping what could steer one. */
export function printable(text: string): string {
  return text.replace(
    /[\p{Cc}\p{Cs}\u2028\u2029\u202a-\u202e\u2066-\u2069]/gu,
    (character) => `\\u${character.charCodeAt(0).toString(16).padStart(4, '0')}`,
  )
}

/** A name as it stands in a message: quoted, printable and of bounded length. */
export function quote(name: string): string {
  return printable(JSON.stringify(name.length > 200 ? `${name.slice(0, 200)}…` : name))
}

export function formatBytes(bytes: number): string {
  const units = ['B', 'KiB', 'MiB', 'GiB', 'TiB']
  const power = Math.min(units.length - 1, Math.floor(Math.log2(Math.max(1, bytes)) / 10))
  return `${power === 0 ? Math.round(bytes) : (bytes / 1024 ** power).toFixed(1)} ${units[power]}`
}
