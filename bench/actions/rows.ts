// The things that a user does. bench/README.md describes each. They run in this order, which needs the least set-up.
import { copyFileSync, rmSync } from 'node:fs'
import { join } from 'node:path'
import { MODEL } from '../mesh/common.js'
import type { Link } from '../speed/network.js'
import { PARTS } from '../speed/parts.js'
import { median, type Sample } from '../speed/results.js'
import { startPair, timeTiny } from '../speed/sync.js'
import { command } from './daemon-members.js'
import type { Term } from './limits.js'
import { CHANNEL, INTERFACES, type Interface, type Settings } from './member.js'
import type { Scene } from './scene.js'

export const SIZES = ['tiny', 'tenth', 'large'] as const
export type Size = (typeof SIZES)[number]

export interface Row {
  /** The interfaces that offer it. */
  through: readonly Interface[]
  /** Those of them that take the large models only when asked, since the daemon does the work as it does for another. */
  repeats?: Interface[]
  sizes?: Size[]
  link?: Link
  /** Unless it starts a process, the call through the interface is added. Without this, each sample brings its own. */
  limit?: Term[]
  /** The daemon does it by itself, so no call is added. */
  isUncalled?: true
  /** Takes one sample, and checks its result. */
  run(scene: Scene): Promise<Sample>
}

/** The versions that a restart and `verify` find. */
const HISTORY = 3

async function timeJoin(scene: Scene, settings?: Settings): Promise<Sample> {
  await scene.follower.erase()
  await scene.withVersions(1, settings)
  const sample = await scene.time(await scene.joining())
  await scene.check(scene.follower)
  return sample
}

const step = (kind: 'sparse' | 'dense', options?: { fromFile: true }) => async (scene: Scene) => {
  await scene.withVersions(1)
  await scene.withFollower()
  const sample = await scene.time(await scene.next(kind, options))
  await scene.check(scene.follower)
  return sample
}

async function intoMirror(scene: Scene, kind: 'first' | 'sparse', settings: { maxMemory?: number } = {}) {
  const mirror = await scene.withFollower({ ...settings, mirror: true })
  const sample = await scene.time(await scene.next(kind))
  await scene.check(join(mirror, MODEL))
  return sample
}

export const ROWS: Record<string, Row> = {
  'start-up': {
    through: ['cli', 'python', 'library'],
    sizes: ['tiny'],
    limit: ['start'],
    async run(scene) {
      await scene.clear()
      // Python's own start, with torch, is not the client's.
      if (scene.through === 'python') await scene.owner.call('blank', { file: scene.model.file })
      const sample = await scene.time(() => scene.withOwner())
      if ((await scene.owner.call('status')).value) throw new Error('A new node has a version.')
      return sample
    },
  },
  'first-publish': {
    through: INTERFACES,
    limit: ['write'],
    async run(scene) {
      await scene.clear()
      await scene.withOwner()
      const sample = await scene.time(await scene.next('first'))
      await scene.check(scene.owner)
      return sample
    },
  },
  join: { through: ['cli', 'python', 'library'], limit: ['start', ['transfer', 'write']], run: timeJoin },
  step: { through: ['python', 'library'], limit: ['compare', 'sync', 'trip'], run: step('sparse') },
  'file-step': {
    through: ['cli', 'library', 'api'],
    limit: ['read', 'sync', 'trip'],
    run: step('sparse', { fromFile: true }),
  },
  status: {
    through: INTERFACES,
    limit: ['trip'],
    async run(scene) {
      await scene.withVersions(1)
      await scene.withFollower()
      await scene.stage.settle()
      const { ms, value } = await scene.owner.call('status')
      if (value !== scene.seq) throw new Error(`The status shows version ${value}, and not ${scene.seq}.`)
      return { ms }
    },
  },
  load: {
    through: ['python', 'library', 'api'],
    limit: ['copy'],
    async run(scene) {
      await scene.withVersions(1)
      await scene.owner.call('blank', { file: scene.model.file })
      const sample = await scene.time(() => scene.owner.call('load'))
      await scene.check(scene.owner, true)
      return sample
    },
  },
  export: {
    through: INTERFACES,
    repeats: ['python', 'api'],
    limit: ['write'],
    async run(scene) {
      await scene.withVersions(1)
      const path = join(scene.stage.newFolder(), 'exported.safetensors')
      const sample = await scene.time(() => scene.owner.call('export', { path }))
      await scene.check(path)
      rmSync(path)
      return sample
    },
  },
  rollback: {
    through: INTERFACES,
    limit: ['sync', 'trip'],
    async run(scene) {
      await scene.withVersions(1)
      await scene.withFollower()
      if (!scene.canUndo) await (await scene.next('sparse'))()
      const sample = await scene.time(() => scene.owner.call('rollback', { version: scene.seq - 1 }))
      scene.model.undo()
      scene.canUndo = false
      scene.seq++
      await scene.check(scene.follower)
      return sample
    },
  },
  verify: {
    through: ['cli'],
    limit: ['hash'],
    async run(scene) {
      await scene.withVersions(HISTORY)
      // It fails if a version's checksum is not the signed one.
      return scene.time(() => scene.owner.call('verify'))
    },
  },
  restart: {
    through: ['cli', 'python', 'library'],
    repeats: ['python'],
    limit: ['start', 'read'],
    async run(scene) {
      await scene.withVersions(1)
      await scene.withFollower()
      await scene.withVersions(HISTORY)
      const sample = await scene.time(await scene.joining())
      await scene.check(scene.follower)
      return sample
    },
  },
  merge: {
    through: INTERFACES,
    repeats: ['cli', 'library', 'api'],
    limit: ['compare', 'sync', 'trip', 'sync'],
    async run(scene) {
      await scene.withVersions(1)
      await scene.withFollower()
      const { owner, follower, seq: base } = scene
      await owner.call('setQuorum', { quorum: 2 })
      const learners = scene.model.twoSteps().map((file, side) => ({ file, party: side ? follower : owner }))
      await Promise.all(learners.map(({ party, file }) => party.call('take', { file, base })))
      const sample = await scene.time(async () => {
        await Promise.all(learners.map(({ party, file }) => party.call('contribute', { file, base })))
        await follower.call('reach', { seq: ++scene.seq })
      })
      scene.canUndo = false
      for (const { file } of learners) rmSync(file)
      await scene.check(follower)
      return sample
    },
  },
  'dense-step': { through: INTERFACES, repeats: ['api'], limit: ['transfer'], run: step('dense') },
  promotion: {
    through: INTERFACES,
    repeats: ['python', 'library', 'api'],
    limit: ['sync', 'trip'],
    async run(scene) {
      await scene.withVersions(1)
      if (!scene.follower.settings?.channel) await scene.owner.call('promote', {})
      await scene.withFollower({ channel: CHANNEL })
      await (await scene.next('sparse'))()
      const sample = await scene.time(() => scene.owner.call('promote', { waitFor: 1 }))
      await scene.check(scene.follower)
      return sample
    },
  },
  'archive-copy': {
    through: ['cli'],
    limit: ['write'],
    isUncalled: true,
    async run(scene) {
      const { owner, model, build } = scene
      await scene.clear()
      const archive = scene.stage.newFolder()
      await scene.withVersions(1, { archive })
      const { value: ms } = await owner.call('archived', { seq: 1 })
      const path = join(model.folder, 'archived.safetensors')
      await command(build, ['export', MODEL, path], { archive, join: (await owner.call('invite')).value })
      await scene.check(path)
      rmSync(path)
      return { ms }
    },
  },
  'archive-restore': {
    through: ['cli'],
    limit: ['start', 'write'],
    async run(scene) {
      const archive = scene.owner.settings?.archive ?? scene.stage.newFolder()
      await scene.follower.erase()
      await scene.withVersions(1, { archive })
      const restore = await scene.joining({ archive })
      // A writer finishes its copy as it stops.
      await scene.owner.stop()
      const sample = await scene.time(restore)
      await scene.check(scene.follower)
      return sample
    },
  },
  'join-ws': {
    through: ['cli'],
    sizes: ['tiny', 'large'],
    async run(scene) {
      const { ms } = await timeJoin(scene)
      const sample = await timeJoin(scene, { listen: ['/ip4/127.0.0.1/tcp/0/ws'] })
      return { ...sample, limitMs: ms, limit: 'the same over TCP' }
    },
  },
  'first-mirror': {
    through: ['cli'],
    limit: ['write', 'transfer'],
    async run(scene) {
      await scene.clear()
      await scene.withOwner()
      return intoMirror(scene, 'first')
    },
  },
  'mirror-step': {
    through: INTERFACES,
    repeats: ['python', 'library', 'api'],
    limit: ['write'],
    async run(scene) {
      await scene.withVersions(1)
      return intoMirror(scene, 'sparse')
    },
  },
  'disk-step': {
    through: ['cli'],
    sizes: ['tenth', 'large'],
    limit: ['write'],
    async run(scene) {
      const settings = { maxMemory: Math.floor(scene.model.bytes.length / 2) }
      await scene.withVersions(1, settings)
      return intoMirror(scene, 'sparse', settings)
    },
  },
  'join-1gbit': {
    through: ['cli'],
    sizes: ['large'],
    link: '1gbit',
    async run(scene) {
      const { stage, model } = scene
      stage.place.shape(stage.link)
      const sample = await timeJoin(scene)
      await scene.clear()
      const file = join(stage.newFolder(), 'model.safetensors')
      copyFileSync(model.file, file)
      const rsync = await startPair(stage, { system: 'rsync-whole', files: [file] })
      return { ...sample, limitMs: (await rsync(0))['rsync-whole'].ms, limit: 'whole-file rsync' }
    },
  },
  'dense-f32-1gbit': {
    through: ['python'],
    sizes: ['large'],
    link: '1gbit',
    async run({ stage, build }) {
      const [builds, peers] = [[{ system: 'weightsync', build }], ['xor-zstd', 'gloo']]
      stage.place.shape()
      const timed = await PARTS['f32-2e-5']({ stage, builds, peers, count: 1 })
      const [best] = peers.toSorted((a, b) => timed[a][0].ms - timed[b][0].ms)
      await stage.close()
      return { ...timed.weightsync[0], limitMs: timed[best][0].ms, limit: `the best peer, ${best}`, modelBytes: 538e6 }
    },
  },
  'tiny-update': {
    through: ['library'],
    sizes: ['tiny'],
    async run(scene) {
      await scene.clear()
      const timed = await timeTiny(scene.stage, scene.build, 500)
      const [ms, limitMs] = [timed.weightsync, timed.echo].map((samples) => median(samples.map((each) => each.ms)))
      return { ms, limitMs, limit: 'a round trip', modelBytes: 4096 }
    },
  },
}
