import { hasCode, WeightSyncError } from '../../errors.js'
import type { PieceReader } from '../../history/content/payload.js'
import { storedPieces, streamingBytes } from '../../history/content/replay.js'
import { nameOf, type PieceRef, sizeOf, type VersionRecord } from '../../history/records/model-records.js'
import { idOf } from '../../history/records/record.js'
import { type Path, piecesOf, type WholeRoute } from '../../history/records/route.js'
import type { HoldingNeeds } from './holding.js'

const MAX_DETOURS = 4
/** Past these, a whole copy is the shorter way. `share` is of the model's size, and binds from the second delta on. */
const LONGEST_PATH = { deltas: 256, share: 1 / 2 }

/** Reads a model's retained versions, around whatever damage the store has. */
export class StoredVersions {
  readonly #needs: HoldingNeeds

  constructor(needs: HoldingNeeds) {
    this.#needs = needs
  }

  /** Turns to peers for what is damaged or missing. */
  reader(signal?: AbortSignal): PieceReader {
    const read = storedPieces(this.#needs.pieces)
    return (piece) =>
      read(piece).catch(async (error: unknown) => {
        if (hasCode(error, 'damaged')) await this.#needs.fetchMissing([piece], signal).catch(() => {})
        return read(piece).catch(() => Promise.reject(error))
      })
  }

  /** The way by deltas that are retained and intact, from the version with this id, if there is one worth taking. */
  path(from: string, to: VersionRecord): Path | undefined {
    const { history, pieces } = this.#needs
    const back = (start: string, isEnd: (id: string) => boolean): { deltas: VersionRecord[]; end: string } => {
      const deltas: VersionRecord[] = []
      for (let end = start; ; end = deltas[deltas.length - 1].parent as string) {
        const { version, payload } = history.retained.get(end) ?? {}
        const isUsable = payload && version?.delta && deltas.length < LONGEST_PATH.deltas
        if (isEnd(end) || !isUsable || !pieces.hasAll(version.pieces)) return { deltas, end }
        deltas.push(version)
      }
    }
    const ancestors = back(idOf(to), (id) => id === from)
    const ids = [...ancestors.deltas.map(idOf), ancestors.end]
    const { deltas: undone, end } = back(from, (id) => ids.includes(id))
    if (!ids.includes(end)) return undefined
    const done = ancestors.deltas.slice(0, ids.indexOf(end)).reverse()
    const all = [...undone, ...done]
    const isShort = sizeOf(all.flatMap((delta) => delta.pieces)) <= to.modelBytes * LONGEST_PATH.share
    return all.length === 1 || (isShort && all.length <= LONGEST_PATH.deltas) ? { undone, done, to } : undefined
  }

  /** Runs `use` while the path's pieces are not reclaimed, with room to read all its deltas at once. */
  async onPath<T>(path: Path, signal: AbortSignal | undefined, use: (read: PieceReader) => Promise<T>): Promise<T> {
    const { pieces, inTransit } = this.#needs
    const deltas = [...path.undone, ...path.done]
    const letGo = pieces.claim(deltas.flatMap((delta) => delta.pieces))
    try {
      const giveBack =
        deltas.length > 1 ? inTransit.take(streamingBytes(deltas), `Loading ${nameOf(path.to)}`) : undefined
      return await use(this.reader(signal)).finally(giveBack)
    } finally {
      letGo()
    }
  }

  /** Runs `use` on a route to the version, which is not reclaimed meanwhile, and again on another if that is damaged. */
  async along<T>(
    version: VersionRecord,
    signal: AbortSignal | undefined,
    use: (route: WholeRoute, read: PieceReader) => Promise<T>,
  ): Promise<T> {
    const { history, pieces } = this.#needs
    const intactRoute = (): WholeRoute | undefined => history.route(idOf(version), { intact: true })
    for (let detours = 0; ; detours++) {
      const route = intactRoute() ?? history.route(idOf(version))
      if (!route) {
        throw new WeightSyncError(
          'gone',
          `The weights of ${nameOf(version)} are not retained on this node. Pin the versions that must stay.`,
        )
      }
      const releases = [history.protect(idOf(version)), pieces.claim(piecesOf(route))]
      try {
        if (!intactRoute()) await this.#fetchWhatLacks(route, signal)
        return await use(route, this.reader(signal))
      } catch (error) {
        if (!hasCode(error, 'damaged')) throw error
        // The piece at fault is no longer listed, so an intact route is another one.
        if (intactRoute() && detours < MAX_DETOURS) continue
        const remedy = 'It is fetched again once a member that has it is online.'
        throw new WeightSyncError('damaged', `Cannot rebuild ${nameOf(version)}. ${error.message} ${remedy}`, {
          cause: error,
        })
      } finally {
        for (const release of releases) release()
      }
    }
  }

  /** Before any memory is taken, and all at once. */
  async #fetchWhatLacks({ base, snapshot, deltas }: WholeRoute, signal: AbortSignal | undefined): Promise<void> {
    const { pieces, fetchMissing } = this.#needs
    const needed = [base.layout, ...(snapshot ?? base).pieces, ...deltas.flatMap((delta) => delta.pieces)]
    const lacking = (): PieceRef[] => pieces.missing(needed)
    await fetchMissing(lacking(), signal).catch(() => {})
    for (const piece of lacking()) await storedPieces(pieces)(piece)
  }
}
