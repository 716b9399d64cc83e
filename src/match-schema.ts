import type { z } from 'zod'

export type Match<T> = { data: T; issue?: undefined } | { data?: undefined; issue: z.core.$ZodIssue }

/**
 * The value as the schema reads it, or its first fault. Use this in place of `safeParse`, which throws on some JSON:
 * an object that poses as a list by its `length`, or so many faults that collecting them overflows the stack.
 */
export function matchSchema<T>(schema: z.ZodType<T>, value: unknown): Match<T> {
  try {
    const { data, error } = schema.safeParse(value)
    return error ? { issue: error.issues[0] } : { data }
  } catch {
    return { issue: { code: 'custom', path: [], message: 'it holds values of the wrong type' } }
  }
}
