// Faults to plant in the node's classes, within one thread, to see that the simulator catches them.
import { Files } from '../../src/history/folder/files.js'
import { Authority } from '../../src/history/records/authority.js'
import { snapshotDueAt, type VersionRef } from '../../src/history/records/model-records.js'
import { idOf } from '../../src/history/records/record.js'
import { PieceStore } from '../../src/history/store/piece-store.js'
import { Store } from '../../src/history/store/store.js'
import { Noticeboard } from '../../src/node/members/noticeboard.js'
import { TwinWatch } from '../../src/node/mesh/twin-watch.js'
import { MeshModel } from '../../src/node/model/mesh-model.js'
import { Models } from '../../src/node/model/models.js'
import { Acks } from '../../src/node/publish/acks.js'
import { RecentPushes } from '../../src/node/publish/recent-pushes.js'
import { ArrayLeases } from '../../src/node/replica/array-leases.js'
import { MemoryHolder } from '../../src/node/replica/memory-holder.js'
import { Readers } from '../../src/node/replica/readers.js'
import type { Replica } from '../../src/node/replica/replica.js'
import { Serving } from '../../src/node/replica/serving.js'
import { Snapshots } from '../../src/node/upkeep/snapshots.js'
import { StoreRoom } from '../../src/node/upkeep/store-room.js'
import { Update } from '../../src/weights/patch/update.js'

type Method = (...args: never[]) => unknown
type Replacement<T, M> = M extends (...args: infer A) => infer R ? (self: T, real: M, ...args: A) => R : never

/** The replacement is given the instance, the real method, and the arguments. */
function replace<T extends Record<K, Method>, K extends keyof T>(
  { prototype }: { prototype: T },
  name: K,
  replacement: Replacement<T, T[K]>,
): void {
  const real = prototype[name]
  function planted(this: T, ...args: never[]): unknown {
    return replacement(this, real.bind(this), ...args)
  }
  Object.assign(prototype, { [name]: planted })
}

function replaceGetter<T, K extends keyof T>({ prototype }: { prototype: T }, name: K, value: T[K]): void {
  Object.defineProperty(prototype, name, { get: () => value })
}

/** docs/simulator.md says what each one is. */
export const KNOWN_FAULTS: Record<string, () => void> = {
  'head-not-live': () => replace(Serving, 'moveTo', (_, real, ...args) => real(...args).catch(() => {})),
  'never-in-place': () => replaceGetter(MemoryHolder, 'mayOverwrite', false),
  'no-room-for-snapshot'() {
    replace(StoreRoom, 'fits', async () => true)
    replace(Store, 'reservation', (_, real, purpose, options) => real(purpose, { ...options, around: undefined }))
  },
  'snapshot-of-live'() {
    const replicas = new WeakMap<Snapshots, Replica>()
    replace(Models, 'followed', (_, real) =>
      real().filter(({ snapshots, replica }) => replicas.set(snapshots, replica)),
    )
    replace(Snapshots, 'makeDue', async (self, real) => {
      const replica = replicas.get(self)
      const { head } = replica?.history ?? {}
      const base = head && replica?.history.baseOf(idOf(head))
      if (!replica || !base || base.seq >= snapshotDueAt(head)) return real()
      // With no route nothing is due, so this only lets go of the marked version.
      const { route } = replica.history
      replica.history.route = () => undefined
      void real()
      replica.history.route = route
      void replica
        .inTurn(async () => {})
        .then(
          () => self.makeEarly(replica.history.head ?? head),
          () => {},
        )
    })
  },
  'counters-from-date': () => replace(TwinWatch, 'isOurs', () => true),
  'newest-roster-wins'() {
    const signed = new Map<string, number>()
    const newest = new WeakMap<Authority, { order: number; alone: Authority }>()
    const { adopt } = Authority.prototype
    replace(Authority, 'adopt', async (self, real, roster) => {
      const order = signed.get(idOf(roster)) ?? signed.size
      signed.set(idOf(roster), order)
      if (order <= (newest.get(self)?.order ?? -1)) return false
      const alone = new Authority(self.mesh)
      await adopt.call(alone, roster)
      newest.set(self, { order, alone })
      return real(roster)
    })
    replace(Authority, 'roleOf', (self, real, ...args) =>
      newest.has(self) ? newest.get(self)?.alone.roleOf(...args) : real(...args),
    )
  },
  'rules-end-with-role': () =>
    replace(Authority, 'vouchesFor', (self, real, record) =>
      record.type === 'snapshot' ? real(record) : self.isWriter(record),
    ),
  'ack-before-sync': () =>
    replace(Files, 'replace', (self, real, path, bytes) =>
      path.endsWith('/head') ? self.place(path, bytes) : real(path, bytes),
    ),
  'pieces-not-synced': () => replace(PieceStore, 'sync', async () => {}),
  'lease-patched'() {
    replace(Update, 'unshare', async () => {})
    replace(ArrayLeases, 'areSafeFrom', () => true)
  },
  'lease-gets-no-undo': () => replace(ArrayLeases, 'giveUndo', () => {}),
  'path-not-checked': () =>
    replace(MemoryHolder, 'openAlong', async (_, real, path, ...rest) => {
      const short = { undone: path.undone.slice(0, -1), done: [], to: path.undone.at(-1) ?? path.to }
      return { ...(await real(path.undone.length > 1 ? short : path, ...rest)), version: path.to }
    }),
  'lock-skipped': () => replace(Readers, 'exclude', async () => () => {}),
  'push-applied-twice': () => replace(RecentPushes, 'versionOf', async () => undefined),
  'lag-one-more': () =>
    replace(Acks, 'audienceOf', (_, real, options, channel, maxLag) => real(options, channel, maxLag && maxLag + 1)),
  'staleness-by-seq': () =>
    replace(MeshModel, 'staleness', async (self, real, asked) =>
      (await real(asked)) === null ? (self.head?.version.seq ?? 0) - (asked as VersionRef).seq : real(asked),
    ),
  'silence-unseen': () => replace(Noticeboard, 'silentSince', () => undefined),
}
