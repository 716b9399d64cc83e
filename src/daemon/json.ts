import { type ErrorCode, printable, type WeightSyncError } from '../errors.js'

export interface ErrorJson {
  code: ErrorCode
  message: string
  retryable: boolean
  details: Record<string, unknown>
}

/** One line that is safe for a terminal. Steps past 2^53 become decimal strings. */
export function toJson(value: unknown): string {
  const exact = (_key: string, item: unknown): unknown => {
    if (typeof item !== 'bigint') return item
    return Number.isSafeInteger(Number(item)) ? Number(item) : String(item)
  }
  return printable(JSON.stringify(value, exact))
}

export function errorJson({ code, message, retryable, details }: WeightSyncError): ErrorJson {
  return { code, message, retryable, details }
}
