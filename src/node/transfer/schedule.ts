// Which piece to ask of whom, as a pure function of one moment of a transfer.
import type { PieceRef } from '../../history/records/model-records.js'

/** Pieces are drawn at random from the next so many, so that neighbours get different ones and can trade. */
export const WINDOW = 128
/** Unless one source's link takes more to fill. */
const MAX_IN_FLIGHT = 24
/** With this many pieces waiting for the disk, no more are asked for: a crash would lose them all. */
const MAX_WRITES = 4
/** How long a transfer may stand still before it presses the author, turns to far members, and gives up. */
export const STILL_MS = { insist: 1500, reachOut: 4000, giveUp: 15_000, whileBusy: 60_000 }
/** A piece that takes so many times the usual is asked of a second source too, so a slow one holds nothing up. */
const OVERDUE = { times: 8, leastMs: 3000, firstMs: 15_000 }

export interface PieceState {
  readonly piece: PieceRef
  /** Who is being asked for it, and since when. */
  readonly asking: readonly unknown[]
  readonly askedAt: number
  /** The author has said that another member has it. */
  readonly elsewhere: boolean
}

export interface SourceState {
  readonly peer: string
  readonly inFlight: number
  readonly slots: number
  /** It has said that it is busy, and is left alone until then. */
  readonly restsUntil: number
  /** It is after pieces of the same model, so it may have more soon. */
  readonly fetching: boolean
  /** It is being asked which pieces it has. */
  readonly polling: boolean
  readonly polledAt: number
  readonly pollsAt: number
  has(hash: string): boolean
}

export interface Moment<P extends PieceState, S extends SourceState> {
  now: number
  /** The next pieces that nobody is being asked for, in the order in which they will be read. */
  waiting: readonly P[]
  asked: readonly P[]
  /** Pieces that have come, and wait for the disk. */
  writes: number
  /** The memory for more pieces on their way. */
  freeBytes: number
  /** In the order in which to ask them. */
  sources: readonly S[]
  /** Whether far members could be drawn from too. */
  hasReserve: boolean
  /** The author, while it is worth taking from others what it has handed out already. */
  spared: string | undefined
  stillMs: number
  /** The usual time from asking for a piece to having it. */
  usualMs: number | undefined
  random(): number
}

export interface Schedule<P, S> {
  asks: { source: S; wanted: P; patient: boolean }[]
  polls: { source: S; hashes: string[] }[]
  /** Nobody can have these, or those who might have gone quiet. */
  lost: readonly P[]
  /** The author is pressed for pieces that it would leave to others. */
  insists: boolean
}

export function schedule<P extends PieceState, S extends SourceState>(moment: Moment<P, S>): Schedule<P, S> {
  const { now, asked, writes, sources, spared, stillMs, usualMs } = moment
  const insists = spared !== undefined && writes + asked.length === 0 && stillMs > STILL_MS.insist
  const asks: Schedule<P, S>['asks'] = []
  const waiting = new Set(moment.waiting)
  let { freeBytes } = moment
  const loadOf = (source: S): number => source.inFlight + asks.filter((ask) => ask.source === source).length
  const ask = (source: S, wanted: P, patient: boolean): boolean => {
    if (wanted.piece.size > freeBytes) return false
    freeBytes -= wanted.piece.size
    waiting.delete(wanted)
    return asks.push({ source, wanted, patient }) > 0
  }
  const ready = sources.filter(({ restsUntil }) => now >= restsUntil)

  const patience = usualMs === undefined ? OVERDUE.firstMs : Math.max(OVERDUE.leastMs, OVERDUE.times * usualMs)
  const overdue = asked.filter(({ askedAt }) => now - askedAt > patience)
  for (const wanted of asked.some(({ asking }) => asking.length > 1) ? [] : overdue) {
    const idle = ready.find((source) => source.inFlight === 0 && source.has(wanted.piece.hash))
    if (idle && ask(idle, wanted, false)) break
  }

  for (const source of writes < MAX_WRITES ? ready : []) {
    let room = Math.min(
      source.slots - loadOf(source),
      Math.max(MAX_IN_FLIGHT, source.slots) - writes - asked.length - asks.length,
    )
    if (room <= 0) continue
    const patient = !insists && source.peer === spared
    const offered = [...waiting].filter(({ piece, elsewhere }) => source.has(piece.hash) && !(patient && elsewhere))
    const isRare = ({ piece }: P): boolean => !sources.some((other) => other !== source && other.has(piece.hash))
    const choices = patient && offered.some(isRare) ? offered.filter(isRare) : offered
    for (; room > 0 && choices.length > 0; room--) {
      const [wanted] = choices.splice(patient ? Math.floor(moment.random() * choices.length) : 0, 1)
      if (!ask(source, wanted, patient)) break
    }
  }

  const polls = sources
    .filter((source) => now >= source.pollsAt && !source.polling && loadOf(source) === 0)
    .map((source) => ({
      source,
      hashes: [...overdue, ...waiting]
        .flatMap(({ piece: { hash } }) => (source.has(hash) ? [] : hash))
        .slice(0, WINDOW),
    }))
    .filter(({ hashes }) => hashes.length > 0)

  const isIdle = writes + asked.length + asks.length === 0 && ready.length === sources.length
  if (isIdle && stillMs >= STILL_MS.giveUp) return { asks, polls, insists, lost: moment.waiting }
  const isHopeful =
    moment.hasReserve ||
    polls.length > 0 ||
    sources.some(({ fetching, polling, polledAt }) => fetching || polling || polledAt === -Infinity)
  const lost = isHopeful ? [] : [...waiting].filter(({ piece }) => !sources.some((source) => source.has(piece.hash)))
  return { asks, polls, insists, lost }
}
