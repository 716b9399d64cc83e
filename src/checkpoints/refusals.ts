import { type ErrorCode, printable, quote, toWeightSyncError, WeightSyncError } from '../errors.js'

/** Keeps the end of a long path, where the file's name is. */
export function quotePath(path: string): string {
  return quote(path.length > 199 ? `…${path.slice(-198)}` : path)
}

/** A few names for a message, and how many more there are. */
export function listNames(names: readonly string[]): string {
  const shown = names.slice(0, 5).map(quote).join(', ')
  return names.length > 5 ? `${shown} and ${names.length - 5} more` : shown
}

/** `cause` continues a sentence that `naming` opens with the file's name. */
export function refusal(cause: string, code: ErrorCode = 'bad_checkpoint'): WeightSyncError {
  return new WeightSyncError(code, cause)
}

export function unsupported(cause: string): WeightSyncError {
  return refusal(cause, 'unsupported_checkpoint')
}

/** A file of a format that is not parsed. `model` says that its content shows it to be one all the same. */
export function foreign(cause: string, model = false): WeightSyncError {
  return new WeightSyncError('unsupported_checkpoint', cause, {
    details: { foreign: true, ...(model && { isModel: true }) },
  })
}

export const isForeign = (error: unknown): boolean => error instanceof WeightSyncError && error.details.foreign === true

export function damaged(detail: string): WeightSyncError {
  return refusal(`the file is damaged (${detail}); copy or save it again.`)
}

export function cutShort(detail: string): WeightSyncError {
  return refusal(`the file is cut short (${detail}); let its writer finish, or copy it again.`, 'truncated')
}

/** Gives an error the name of the file that it is about, unless it has one. `details.path` then holds the path. */
export function naming(path: string, thrown: unknown, verb: 'read' | 'write' = 'read'): WeightSyncError {
  const missing = verb === 'read' && ['ENOENT', 'ENOTDIR'].includes((thrown as NodeJS.ErrnoException)?.code ?? '')
  const error = missing ? refusal('there is no such file or folder.', 'not_found') : toWeightSyncError(thrown)
  if ('path' in error.details || error.code === 'aborted' || error.code === 'timeout') return error
  const cause = error.message.replace(/^[A-Z](?=[a-z ])/, (letter) => letter.toLowerCase())
  return new WeightSyncError(error.code, `Cannot ${verb} ${quotePath(path)}: ${printable(cause)}`, {
    cause: thrown,
    details: { ...error.details, path },
  })
}

export async function about<T>(path: string, work: () => Promise<T>, verb: 'read' | 'write' = 'read'): Promise<T> {
  try {
    return await work()
  } catch (error) {
    throw naming(path, error, verb)
  }
}
