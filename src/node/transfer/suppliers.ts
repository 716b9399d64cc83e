import { toWeightSyncError, WeightSyncError } from '../../errors.js'
import { refOf, type VersionRef } from '../../history/records/model-records.js'
import type { Archive } from '../archive/archive.js'
import type { Noticeboard } from '../members/noticeboard.js'
import type { Links } from '../mesh/links.js'
import type { Request } from '../mesh/messages.js'
import type { Requests } from '../mesh/requests.js'
import type { Problems } from '../runtime/problems.js'

interface SuppliersNeeds {
  problems: Problems
  noticeboard: Noticeboard
  links: Links
  requests: Pick<Requests, 'nextHop' | 'askForPiece'>
  archive: Archive | undefined
}

/** Stands for the archive among peers. */
export const ARCHIVE = 'archive'

/** The other members and the archive, as those who can supply a model's records and pieces. */
export class Suppliers {
  readonly #needs: SuppliersNeeds

  constructor(needs: SuppliersNeeds) {
    this.#needs = needs
  }

  /** The heads that members who are online report, and the archive's. */
  heads(model: string): VersionRef[] {
    const { noticeboard, archive } = this.#needs
    const reported = noticeboard.followers(model).flatMap(({ peer }) => noticeboard.positionOf(peer, model)?.head ?? [])
    const archived = archive?.headOf(model)
    return archived ? [...reported, refOf(archived)] : reported
  }

  /** Those in reach whose head is this version or a later one, the best placed first. */
  of(model: string, version?: VersionRef): string[] {
    const { noticeboard, links, requests, archive } = this.#needs
    const reaches = (head: VersionRef): boolean => !version || head.id === version.id || head.seq > version.seq
    const archived = archive?.isInReach && archive.headOf(model)
    return noticeboard
      .followers(model)
      .flatMap(({ peer }) => {
        const { head, problem } = noticeboard.positionOf(peer, model) ?? {}
        // One whose own head is damaged offers none, and may still have the piece that another lacks.
        const supplies = head ? reaches(head) : !version && problem?.code === 'damaged'
        if (!supplies || !requests.nextHop(peer)) return []
        return { peer, rank: (links.has(peer) ? 0 : 2) + (head && head.id === version?.id ? 0 : 1) }
      })
      .sort((a, b) => a.rank - b.rank)
      .map(({ peer }) => peer)
      .concat(archived && reaches(refOf(archived)) ? ARCHIVE : [])
  }

  askForPiece(
    peer: string,
    model: string,
    { size, ...request }: Request<'piece'> & { size: number },
  ): ReturnType<Requests['askForPiece']> {
    const { requests, archive } = this.#needs
    if (archive && peer === ARCHIVE) return archive.piece(model, { hash: request.hash, size })
    return requests.askForPiece(peer, request, size)
  }

  /** The `seq` of the newest snapshot that it offers to joiners. */
  newestSnapshot(peer: string, model: string): number {
    return this.#needs.noticeboard.positionOf(peer, model)?.snapshot ?? 0
  }

  /** Names one that failed, in the status. One that merely left is not to blame. */
  blame(peer: string, model: string, cause: unknown): void {
    const { code, message } = toWeightSyncError(cause)
    const member = this.#needs.noticeboard.members.get(peer)
    if (!member || code === 'unreachable' || code === 'stopped') return
    const error = new WeightSyncError(code, `Dropped ${peer} as a source: ${message}`)
    member.blame = this.#needs.problems.report(error, { peer, model })
  }
}
