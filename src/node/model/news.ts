import { WeightSyncError } from '../../errors.js'
import { beats, nameOf } from '../../history/records/model-records.js'
import type { Archive } from '../archive/archive.js'
import type { Announcements } from '../follow/announcements.js'
import type { Notice } from '../members/notices.js'
import type { Link } from '../mesh/link.js'
import type { Mesh } from '../mesh/mesh.js'
import type { Request } from '../mesh/messages.js'
import type { BackgroundJob } from '../runtime/tasks.js'
import type { Models } from './models.js'
import type { ModelServices } from './services.js'

/** Members go offline, and routes to them appear, with no event of their own. */
const LOOK_EVERY_MS = 2000
/** One look reads every member's report, and a joiner is sent them all at once. */
const BATCH_MS = 20

interface NewsNeeds extends Mesh {
  announcements: Announcements
  models: Models
  archive: Archive | undefined
}

/** Takes what the node hears, from the mesh, its archive and its store, to the models that it concerns. */
export class News {
  readonly #needs: NewsNeeds
  readonly #looking: BackgroundJob

  constructor(needs: NewsNeeds) {
    this.#needs = needs
    const { tasks, noticeboard, links, store, models, archive } = needs
    this.#looking = tasks.job(() => models.followed().forEach(lookAtMembers))
    noticeboard.on('notice', (notice) => this.#noticed(notice))
    noticeboard.on('ruled', ({ type, model }) =>
      type === 'policy' ? models.find(model)?.merger.closeIfDue() : models.ruled(model),
    )
    links.on('greeted', (link) => this.#greeted(link))
    archive?.on('looked', () => {
      for (const model of archive.models()) models.reported(model)?.follower.lookAtHeads()
      for (const { copier } of models.followed()) copier?.errand.soon()
    })
    store.pieces.on('damaged', (hash) => this.#damaged(hash))
    tasks.every(
      () => LOOK_EVERY_MS,
      () => {
        models.dropUnused()
        this.#looking.now()
        for (const { announcer } of models.followed()) announcer.reportIfUntold()
      },
    )
  }

  /** A neighbour's own word of where it stands with a model. */
  answerHead(request: Request<'head'>, from: string, tail: Uint8Array): void {
    const { changes, noticeboard, links, announcements, models } = this.#needs
    const { position, counter, isLeaf } = request
    const member = noticeboard.members.get(from)
    const link = links.get(from)
    if (!member) return
    if (link) link.leafAt = isLeaf ? (position.applied?.id ?? '') : undefined
    noticeboard.place(member, position, counter)
    changes.notify()
    const services = position.head && models.reported(position.model)
    if (!services) return
    announcements.keep(request, tail)
    services.follower.lookAtHeads()
    services.signatures.seek()
  }

  #noticed(notice: Notice): void {
    const { peer, models } = this.#needs
    for (const { follower, signatures } of notice.type === 'roster' ? models.followed() : []) {
      follower.retry()
      signatures.seek()
    }
    if (notice.type !== 'report' || notice.author === peer) return
    for (const { model, head } of notice.positions) {
      const services = head && models.reported(model)
      if (services && beats(head, services.replica.headRef)) services.follower.lookAtHeads()
    }
    this.#looking.within(BATCH_MS)
  }

  #greeted(link: Link): void {
    for (const { announcer, follower, repair, offers, target } of this.#needs.models.followed()) {
      announcer.tellAgain(link)
      follower.retry()
      repair.soon()
      target.soon()
      offers.offerNow()
    }
  }

  #damaged(hash: string): void {
    const { problems, store, models } = this.#needs
    const owners = store.missing().filter(({ pieces }) => pieces.some((piece) => piece.hash === hash))
    const first = owners.at(0)?.version
    const message = `The stored piece ${hash.slice(0, 12)}${first ? ` of ${nameOf(first)}` : ''} is damaged or missing. ${first ? 'It will be fetched again from a member that has it.' : 'No retained version needs it.'}`
    problems.report(new WeightSyncError('damaged', message), first && { model: first.model })
    for (const { version } of owners) models.find(version.model)?.repair.soon()
  }
}

function lookAtMembers({ readiness, follower, signatures, merger }: ModelServices): void {
  readiness.measureLag()
  follower.lookAtHeads()
  signatures.seek()
  merger.closeIfDue()
}
