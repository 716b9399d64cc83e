export interface BackOff {
  first: number
  most: number
}

/** The milliseconds to wait after a failure, when there were `earlier` ones in a row before it. */
export function backOff(earlier: number, { first, most }: BackOff): number {
  return Math.min(most, first * 2 ** earlier)
}
