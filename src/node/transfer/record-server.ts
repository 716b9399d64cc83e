import type { Authority } from '../../history/records/authority.js'
import {
  parentOf,
  type SnapshotRecord,
  type VersionRecord,
  type VersionRef,
} from '../../history/records/model-records.js'
import type { ModelHistory } from '../../history/store/model-history.js'
import type { Answer, Request } from '../mesh/messages.js'
import type { ServedPieces } from './served-pieces.js'

const REPLY_BYTES = 4 * 2 ** 20
const SNAPSHOTS_OF_A_KIND = 3

interface RecordServerNeeds {
  authority: Authority
  histories: ReadonlyMap<string, ModelHistory>
  served: ServedPieces
}

/** Answers other members' questions about a model's history. */
export class RecordServer {
  readonly #needs: RecordServerNeeds

  constructor(needs: RecordServerNeeds) {
    this.#needs = needs
  }

  async answerVersions({ model, from, count }: Request<'versions'>): Promise<Answer<'versions'>> {
    const history = this.#needs.histories.get(model)
    const versions: VersionRecord[] = []
    let bytes = 0
    for (let next: VersionRef | undefined = from; next && versions.length < count && bytes < REPLY_BYTES; ) {
      const version: VersionRecord | undefined = await history?.record(next)
      if (!version) break
      versions.push(version)
      bytes += JSON.stringify(version).length
      next = parentOf(version)
    }
    return { versions }
  }

  /** Those of former writers follow, for an owner that has yet to say which of them stay good. */
  answerSnapshots({ model, upTo }: Request<'snapshots'>, from: string): Answer<'snapshots'> {
    const { authority, histories, served } = this.#needs
    const history = histories.get(model)
    // Those past the head are left from a branch that was cut off, and would crowd out the ones that lead somewhere.
    const all = [...(history?.snapshots.values() ?? [])]
      .filter(({ version }) => version.seq <= (upTo ?? history?.head?.seq ?? 0))
      .sort((a, b) => b.version.seq - a.version.seq)
    const newest = (isOfKind: (snapshot: SnapshotRecord) => boolean): SnapshotRecord[] =>
      all.filter(isOfKind).slice(0, SNAPSHOTS_OF_A_KIND)
    const vouched = newest((snapshot) => authority.vouchesFor(snapshot))
    // Whoever asks is about to fetch the newest, which must not be reclaimed in between.
    const [piece] = vouched[0]?.pieces ?? []
    if (piece && !served.recipientOf(piece.hash)) served.note(piece.hash, from)
    return {
      snapshots: [...vouched, ...newest((each) => authority.isByFormerWriter(each) && !authority.vouchesFor(each))],
    }
  }
}
