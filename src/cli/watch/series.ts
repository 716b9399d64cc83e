// What checkpoints' names say of their order, and of which belong together. Names come without their extensions.
import { parseStep } from '../../checkpoints/checkpoint.js'

const NATURAL = new Intl.Collator('en', { numeric: true })
/** A score such as `val_loss=0.40` or `acc_0.93`, which says nothing of order. */
const SCORE =
  /(?<!(?:step|iter|iteration|epoch|checkpoint|ckpt)s?)=-?(?:\d+(?:\.\d+)?(?:e-?\d+)?|nan|inf)|\d+\.\d+(?:e-?\d+)?/gi

const withoutScores = (name: string): string => name.replace(SCORE, '~')

export const isNumbered = (name: string): boolean => /\d/.test(withoutScores(name).replace(/-v\d+$/, ''))

export function stepIn(name: string): bigint | undefined {
  const plain = withoutScores(name)
  const found =
    /(?:step|iter|iteration)s?[-_=]?(\d+)/i.exec(plain) ?? /(?:(?:checkpoint|ckpt)s?[-_=]?|^(?=\d+$))(\d+)/i.exec(plain)
  return parseStep(found?.[1])
}

const epochIn = (name: string): bigint | undefined => parseStep(/epochs?[-_=]?(\d+)/i.exec(withoutScores(name))?.[1])

/** Oldest first. */
export function byAge(a: string, b: string): number {
  for (const [first, second] of [
    [epochIn(a), epochIn(b)],
    [stepIn(a), stepIn(b)],
  ]) {
    if (first !== undefined && second !== undefined && first !== second) return first < second ? -1 : 1
  }
  return NATURAL.compare(withoutScores(a), withoutScores(b))
}

/** Equal for the checkpoints of one series. Lightning adds `-v1` to a name that is taken. */
export const seriesOf = (name: string): string =>
  withoutScores(name.replace(/-v\d+$/, ''))
    .replace(/\d+|best|latest|last|final/gi, '')
    .replace(/[-_.~ ]+/g, ' ')
    .trim()
