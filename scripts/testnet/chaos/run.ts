// One seed: start a mesh behind proxies, work it under faults, heal it, and judge the history.
import { writeFile } from 'node:fs/promises'
import { join } from 'node:path'
import { setTimeout as sleep } from 'node:timers/promises'
import type { Context } from '../../../src/cli/context.js'
import { toJson } from '../../../src/daemon/json.js'
import { toWeightSyncError } from '../../../src/errors.js'
import type { NodeStatus, Role, VersionRef } from '../../../src/node/api.js'
import { MODEL } from '../daemon.js'
import { Mesh } from '../mesh.js'
import { Random } from '../random.js'
import { checkHistory } from './checks.js'
import { type Entry, History, only, seen } from './history.js'
import { Links } from './links.js'
import { Nemesis } from './nemesis.js'
import { NODES, planFaults, WRITERS } from './schedule.js'
import { Workload } from './workload.js'

/** Over the longest that a node waits before it dials again, added to the longest before it fetches again. */
const SETTLE_MS = 120_000
const POLL_MS = 200
/** About ten copies of the model, so that nodes have to reclaim as they go. */
const MAX_DISK = '24MiB'

export interface Report {
  seed: number
  ok: boolean
  violations: string[]
  counts: Record<'faults' | 'damagedPieces' | 'versions' | 'forks' | 'reads' | 'proxiedBytes', number>
  /** From the end of the last fault until the last node applied its last version. */
  settledMs: number | null
  /** Holds the history, logs and data, if they were kept. */
  folder: string | null
}

async function settle(mesh: Mesh, history: History): Promise<void> {
  const deadline = performance.now() + SETTLE_MS
  for (;;) {
    const statuses = await Promise.all(mesh.daemons.map((daemon) => daemon.call<NodeStatus>('GET status')))
    const heads = statuses.map(({ models }): VersionRef | null => {
      const { seq, id } = models[MODEL] ?? {}
      return id ? { seq, id } : null
    })
    const agreed = heads.every((head) => head && head.id === heads[0]?.id)
    const known = statuses.every(({ models }) => models[MODEL]?.lag === 0)
    if ((agreed && known) || performance.now() > deadline) {
      history.add({ type: 'settled', heads })
      return writeFile(join(mesh.folder, 'status.json'), toJson(statuses))
    }
    await sleep(POLL_MS, undefined, { signal: mesh.signal })
  }
}

async function play(mesh: Mesh, links: Links, history: History, seed: number, duration: number): Promise<void> {
  const random = new Random(seed)
  const schedule = planFaults(random.fork(), duration)
  const nemesis = new Nemesis(mesh, links, history, random.fork())
  const workload = new Workload(mesh, history)
  for (const [node, daemon] of mesh.daemons.entries()) {
    daemon.extras = {
      imports: [new URL(`./caller-id.js?node=${node}`, import.meta.url).href],
      flags: ['--announce', `/ip4/127.0.0.1/tcp/${await links.open(node)}`, '--max-disk', MAX_DISK],
    }
    daemon.on('version', (version) => history.add({ type: 'applied', node, version: seen(version) }))
    daemon.on('problem', (problem) => history.add({ type: 'problem', node, ...problem }))
  }
  await mesh.start((node) => nemesis.connect(node))
  await (await workload.write(0, 'publish', random)).answered
  await settle(mesh, history)

  const healing = nemesis.run(schedule).then(() => {
    workload.stop()
    history.add({ type: 'healed' })
  })
  await Promise.all([workload.run(random), healing])
  await settle(mesh, history)
  await Promise.all(NODES.map((node) => workload.read(node)))
  await Promise.all(NODES.map((node) => nemesis.kill(node)))
}

function summarise(entries: Entry[], proxiedBytes: number): Pick<Report, 'counts' | 'settledMs'> {
  const versions = new Map(only(entries, 'applied').map(({ version }) => [version.id, version.seq]))
  const [healed] = only(entries, 'healed')
  const last = only(entries, 'applied').at(-1)
  return {
    counts: {
      faults: only(entries, 'fault').length,
      damagedPieces: only(entries, 'damaged').flatMap(({ pieces }) => pieces).length,
      versions: versions.size,
      forks: versions.size - new Set(versions.values()).size,
      reads: only(entries, 'read').length,
      proxiedBytes,
    },
    settledMs: healed && last ? Math.max(0, last.ms - healed.ms) : null,
  }
}

/** The folder of a run that fails is kept. */
export async function runSeed(
  context: Context,
  seed: number,
  options: { duration: number; dir?: string },
): Promise<Report> {
  const roles = NODES.slice(1).map((node): Role => (WRITERS.includes(node) ? 'writer' : 'reader'))
  const mesh = new Mesh(context, roles, options.dir)
  const links = new Links()
  const history = new History()
  try {
    const violations = await play(mesh, links, history, seed, options.duration).then(
      () => checkHistory(history.entries),
      (error: unknown) => {
        context.signal.throwIfAborted()
        return [`The run broke off: ${toWeightSyncError(mesh.signal.reason ?? error).message}`]
      },
    )
    const { entries } = history
    const ok = violations.length === 0
    mesh.keepFolder ||= !ok
    await writeFile(join(mesh.folder, 'history.jsonl'), entries.map((entry) => `${toJson(entry)}\n`).join(''))
    return { seed, ok, violations, ...summarise(entries, links.carried), folder: mesh.keepFolder ? mesh.folder : null }
  } finally {
    links.close()
    await mesh.close()
  }
}
