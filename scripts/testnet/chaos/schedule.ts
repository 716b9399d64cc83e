// Which faults strike when. The seed alone decides this; what they hit in flight is up to the machine.
import type { Random } from '../random.js'
import type { Impairment } from './links.js'

export const NODES = [0, 1, 2, 3, 4]
export const WRITERS = [0, 1]

const KINDS = ['kill', 'pause', 'cut', 'throttle', 'damage'] as const
const GAP_MS = [300, 1300] as const
const LENGTH_MS = [500, 4000] as const
/** One fault in ten lasts this many times as long, which in a long run outlasts the nodes' own timeouts. */
const LONG = 8

/** In milliseconds, from the start of the faults. */
type Timing = { at: number; lasts: number }

export type NodeFault = Timing & { node: number } & ({ kind: 'kill' | 'pause' } | { kind: 'damage'; kill: boolean })
export type LinkFault = Timing & { kind: 'cut' | 'throttle'; side: number[]; other: number[]; how: Impairment }
export type Fault = NodeFault | LinkFault

export interface Schedule {
  /** The nodes whose stores may be damaged. The others' never are, so nothing excuses a loss there. */
  fragile: number[]
  faults: Fault[]
  duration: number
}

function sides(random: Random): { side: number[]; other: number[] } {
  const order = random.shuffled(NODES)
  const size = 1 + random.below(2)
  return { side: order.slice(0, size), other: order.slice(size, random.chance(0.7) ? undefined : size + 2) }
}

/** Kinds are dealt like cards, so any run of 6.5 s or more has them all. Every fault ends by `duration`. */
export function planFaults(random: Random, duration: number): Schedule {
  const fragile = random.shuffled(NODES).slice(0, 2)
  const faults: Fault[] = []
  let deck: Fault['kind'][] = []
  for (let at = random.between(...GAP_MS); at < duration; at += random.between(...GAP_MS)) {
    if (deck.length === 0) deck = random.shuffled(KINDS)
    const kind = deck.pop() as Fault['kind']
    const lasts = random.between(...LENGTH_MS) * (random.chance(0.1) ? LONG : 1)
    const when = { at: Math.floor(at), lasts: Math.min(duration - Math.floor(at), Math.floor(lasts)) }
    if (kind === 'kill' || kind === 'pause') faults.push({ ...when, kind, node: random.pick(NODES) })
    else if (kind === 'damage') faults.push({ ...when, kind, node: random.pick(fragile), kill: random.chance(0.5) })
    else {
      const how = kind === 'cut' ? random.pick(['reset', 'silence'] as const) : 2 ** (14 + random.below(5))
      faults.push({ ...when, kind, ...sides(random), how })
    }
  }
  return { fragile, faults, duration }
}
