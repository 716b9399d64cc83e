import type { PieceReader } from '../../history/content/payload.js'
import { streamDeltas, streamingBytes, streamRoute } from '../../history/content/replay.js'
import { nameOf, type VersionRecord } from '../../history/records/model-records.js'
import { idOf } from '../../history/records/record.js'
import type { Route } from '../../history/records/route.js'
import { lacksMemory, type MemoryPool } from '../../weights/memory/ledger.js'
import type { Coding } from '../../weights/patch/jobs.js'
import { blocksOf, scanOf } from '../../weights/tensors/source.js'
import type { Holder, Loaded, Lock, Staged, Switch } from './holder.js'
import { stageJump } from './jump.js'
import { makeLive } from './loading.js'
import type { Replica } from './replica.js'
import type { StoredVersions } from './stored-versions.js'

interface MoverNeeds {
  coding: Coding & { signal: AbortSignal }
  inTransit: MemoryPool
  replica: Pick<Replica, 'current' | 'history'>
  stored: StoredVersions
  holder: Holder
}

/** Takes a holder to any retained version, forwards or backwards, with no other going live on the way. */
export class Mover {
  readonly #needs: MoverNeeds

  constructor(needs: MoverNeeds) {
    this.#needs = needs
  }

  /** Call it in a turn. With `afresh`, what the holder has is not built on. */
  async move(version: VersionRecord, lock: Lock, afresh: boolean): Promise<Switch> {
    const { coding, replica, stored, holder } = this.#needs
    const { live } = holder
    if (live && !afresh && live.version.layout.hash === version.layout.hash) {
      const route = replica.history.routeFrom(idOf(live.version), idOf(version), { intact: true })
      if (route && !route.base && route.deltas.length === 1)
        return makeLive(holder, version, route, stored.reader(), coding, lock)
      const staged = await this.#jump(live, version, route).catch((error: unknown) =>
        lacksMemory(error) ? undefined : Promise.reject(error),
      )
      if (staged) return staged.commit(version, lock).finally(staged.discard)
    }
    holder.requireRoom(version.modelBytes, `Loading ${nameOf(version)}`)
    return stored.along(version, coding.signal, (route, read) => makeLive(holder, version, route, read, coding, lock))
  }

  #jump(live: Loaded, version: VersionRecord, route: Route | undefined): Promise<Staged> {
    const { coding, replica, stored, holder } = this.#needs
    const { current } = replica
    if (current && idOf(current.version) === idOf(version)) return stageJump(holder, version, current.source, coding)
    if (route && !route.base) return this.#stream(live, version, route, stored.reader())
    return stored.along(version, coding.signal, (whole, read) => this.#stream(live, version, whole, read))
  }

  async #stream(live: Loaded, version: VersionRecord, route: Route, read: PieceReader): Promise<Staged> {
    const { coding, inTransit, holder } = this.#needs
    const start = { ...blocksOf(scanOf(live.source)), hashes: live.source.hashes, finish: async () => {} }
    const source = route.base ? await streamRoute(route, read) : streamDeltas(start, live.version, route.deltas, read)
    const giveBack = await inTransit.takeInTurn(streamingBytes(route), `Loading ${nameOf(version)}`, coding.signal)
    return stageJump(holder, version, source, coding).finally(giveBack)
  }
}
