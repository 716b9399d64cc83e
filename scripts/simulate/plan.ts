// What a seed draws before its world starts.
import type { Role, ServiceOptions } from '../../src/node/api.js'
import type { MachinePlan } from './machine/machine.js'
import type { Random } from './machine/random.js'

export const FAULTS = [
  'loss',
  'delay',
  'partition',
  'crash',
  'absence',
  'readErrors',
  'writeErrors',
  'fullDisk',
  'flippedBits',
  'clocks',
  'restore',
  'sinks',
] as const
export const WORK = [
  'publish',
  'burst',
  'push',
  'upload',
  'stopDuringWait',
  'decideAndLeave',
  'newLayout',
  'folder',
  'rollback',
  'resume',
  'staleness',
  'pin',
  'lease',
  'stuckReader',
  'client',
  'gc',
  'survey',
  'round',
  'join',
  'role',
  'revoke',
  'promote',
  'hold',
  'delete',
] as const
export type Fault = (typeof FAULTS)[number]
export type Work = (typeof WORK)[number]

const KIB = 1024
/** The folder's own files, the records, and what the store leaves free for rewriting them. */
const STORE_OVERHEAD = 256 * KIB

export interface ModelPlan {
  name: string
  /** The most that any of its layouts takes. */
  bytes: number
  /** The share of its values that a usual step changes. */
  density: number
  metadataBytes: number
}

export interface MemberPlan extends MachinePlan {
  role: Role
  /** The models of which it has a sink. */
  sinks?: string[]
  /** Its budgets are too small for what it follows, so it owes only an error that says so. */
  isStarved: boolean
}

export interface Plan {
  models: ModelPlan[]
  /** The first is the owner. */
  members: MemberPlan[]
  faults: Fault[]
  work: Work[]
  steps: number
  /** The usual time between two steps. */
  stepMs: number
}

export function plainMember(role: Role, changes: Partial<MemberPlan> = {}): MemberPlan {
  return {
    role,
    isStarved: false,
    options: {},
    hasFolder: true,
    listens: true,
    bytesPerMs: 100_000,
    latencyMs: 1,
    diskMs: 2,
    ...changes,
  }
}

/** The disk with which docs/history.md says that a follower can serve joiners while no writer is online. */
export function roomToServe(models: readonly ModelPlan[]): number {
  const each = ({ bytes, metadataBytes }: ModelPlan): number =>
    Math.max(5 * bytes, 3 * bytes + 256 * KIB) + 100 * metadataBytes
  return models.reduce((sum, model) => sum + each(model), STORE_OVERHEAD)
}

/** Tight budgets are still those that docs/history.md says are enough. */
export function drawMember(random: Random, models: readonly ModelPlan[], isOwner = false): MemberPlan {
  const role = isOwner ? 'writer' : random.oneOf('reader', 'reader', 'learner', 'writer')
  const chosen = models.filter(() => random.chance(0.6))
  const followed = random.chance(0.25) && chosen.length > 0 ? chosen : undefined
  const sizes = (followed ?? models).map(({ bytes }) => bytes)
  const [all, largest] = [sizes.reduce((sum, bytes) => sum + bytes), Math.max(...sizes)]
  const records = (followed ?? models).reduce((sum, { metadataBytes }) => sum + 8 * metadataBytes + 48 * KIB, 0)
  const hasFolder = isOwner || random.chance(0.85)
  const isStarved = role === 'reader' && hasFolder && random.chance(0.06)
  const spare = role === 'reader' ? random.between(0.05, 1) : random.between(1.1, 2.5)
  const tight = {
    maxMemory: hasFolder && random.chance(0.4) ? Math.ceil(all + spare * largest) : undefined,
    maxDisk: random.chance(0.5) ? Math.ceil(random.between(5, 7) * all + records + STORE_OVERHEAD) : undefined,
  }
  const starved = {
    maxMemory: random.chance(0.5) ? Math.ceil(largest / 3) : undefined,
    maxDisk: 96 * KIB + Math.ceil(largest / 3),
  }
  // With no room for a model, with room for its sparse steps, or with room for some of its models.
  const shortOfMemory = [largest / 3, 1.1 * largest, 2.2 * largest][random.int(0, 8)]
  const usesDisk = hasFolder && !isStarved && shortOfMemory !== undefined
  const onDisk = { maxMemory: Math.ceil(shortOfMemory), maxDisk: tight.maxDisk && tight.maxDisk + 4 * all }
  const { maxMemory, maxDisk }: ServiceOptions = isStarved ? starved : usesDisk ? onDisk : tight
  const channel = !isStarved && random.chance(isOwner ? 0.05 : 0.2) ? 'stable' : undefined
  const sinks = { sinkMs: random.scale(5, 3000), sinks: (followed ?? models).map(({ name }) => name) }
  return {
    ...{ role, isStarved, hasFolder, mayMoveToDisk: usesDisk },
    ...(random.chance(0.35) && sinks),
    // The same for all members of a world.
    lists: models[0].bytes % 20 === 0,
    options: {
      ...{ maxMemory, channel },
      // What it serves stays retained, and may have a working file of its own.
      maxDisk: maxDisk && channel ? maxDisk + 6 * all + records : maxDisk,
      models: followed?.map(({ name }) => name),
      maxUploads: random.oneOf(undefined, undefined, 1),
      maxUploadRate: random.chance(0.1) ? 200 * KIB : undefined,
      lockTimeout: random.oneOf(undefined, 500),
      threads: random.int(1, 3),
    },
    listens: isOwner || random.chance(0.75),
    bytesPerMs: random.scale(200, 100_000),
    latencyMs: random.scale(0.1, 60),
    diskMs: random.scale(0.2, 40),
  }
}

export function drawPlan(random: Random): Plan {
  const models = Array.from(
    { length: random.oneOf(1, 1, 1, 2, 3) },
    (_, index): ModelPlan => ({
      name: `m${index}`,
      // Snapshots come due at 256 KiB of deltas, and a piece has 1 MiB.
      bytes:
        4 *
        Math.floor(
          (random.chance(0.01)
            ? 1200 * KIB
            : random.oneOf(random.scale(KIB, 40 * KIB), random.scale(60 * KIB, 300 * KIB))) / 4,
        ),
      density: random.oneOf(0.01, 0.05, 0.3, 1),
      metadataBytes: random.chance(0.1) ? 20 * KIB : 0,
    }),
  )
  const members = Array.from({ length: random.oneOf(2, 2, 2, 3, 3, 3, 3, 4, 4, 5, random.int(6, 8)) }, (_, index) =>
    drawMember(random, models, index === 0),
  )
  // A few kinds at a time go deeper than all kinds at once.
  const [faultShare, workShare] = [random.oneOf(0.15, 0.35, 0.7), random.oneOf(0.25, 0.5, 0.9)]
  return {
    ...{ models, members },
    faults: FAULTS.filter(() => random.chance(faultShare)),
    work: WORK.filter((kind) => kind === 'publish' || random.chance(kind === 'delete' ? workShare / 3 : workShare)),
    // A version costs about the square of the members.
    steps: Math.ceil(random.int(30, 110) / members.length),
    stepMs: random.scale(30, 700),
  }
}
