// Daemons of either side, on loopback. A check fails if one of its daemons logs a problem that it did not expect.
import { join } from 'node:path'
import { expect, onTestFinished, vi } from 'vitest'
import { controlOf } from './control.js'
import { runNode, scratch, spawnNode } from './process.js'
import { digestOf } from './weights.js'

export const LOOPBACK = ['--listen', '/ip4/127.0.0.1/tcp/0']

/** What any node may meet while members come and go. None of them refuses a frame or a record. */
const PASSING = ['unreachable', 'unavailable', 'stalled', 'busy', 'aborted', 'stopped']

/** The JSON of a command that must succeed. */
export const cli = async (side, ...args) => (await runNode([side.main, ...args, '--json']))[0]

/** Retries until `check` stops throwing. It is for state that has no event, such as a roster or a policy. */
export const eventually = (check) => vi.waitFor(check, { timeout: 60_000, interval: 50 })

/** Resolves once it is ready. `tolerated` lists more codes that it may log. */
export async function startDaemon(side, { dir = join(scratch(), 'data'), flags = LOOPBACK, tolerated = [] } = {}) {
  const running = spawnNode([side.main, 'run', '--dir', dir, '--json', ...flags])
  onTestFinished(async () => {
    const { code, lines } = await running.stop()
    const problems = lines.filter((line) => line.event === 'problem' && ![...PASSING, ...tolerated].includes(line.code))
    expect(problems, `problems of a ${side.name} daemon`).toEqual([])
    expect(code, `the exit code of a ${side.name} daemon`).toBe(0)
  })
  /** The first line of the log, past or future, that has these fields. */
  const logged = (fields) => running.line((line) => Object.entries(fields).every(([key, value]) => line[key] === value))
  const { peer, addresses } = await logged({ event: 'ready' })
  return {
    ...controlOf(dir),
    side,
    dir,
    peer,
    addresses,
    logged,
    stop: running.stop,
    cli: (...args) => cli(side, ...args, '--dir', dir),
  }
}

/** Resolves once the owner counts it as online, so that a `wait` includes it. */
export async function joinDaemon(side, owner, role, { flags = LOOPBACK, ...options } = {}) {
  const daemon = await startDaemon(side, { ...options, flags: [...flags, '--join', await owner.invite(role)] })
  await untilOnline(owner, daemon)
  return daemon
}

export const memberOf = async (daemon, { peer }) => (await daemon.status()).peers.find((other) => other.peer === peer)

const untilOnline = (daemon, member) =>
  eventually(async () => expect(await memberOf(daemon, member)).toMatchObject({ online: true }))

/** Snapshots are written in the background, and only `verify` shows them. */
export const untilSnapshot = (daemon) =>
  eventually(async () => expect((await daemon.cli('verify', 'policy')).counts.snapshots).toBeGreaterThan(0))

/** Each daemon reaches this very version, and serves exactly the model's bits. */
export async function expectHeld(daemons, version, model) {
  for (const daemon of daemons) {
    expect(await daemon.reach(version)).toMatchObject({ seq: version.seq, id: version.id })
    expect(await daemon.digest(), `the weights of a ${daemon.side.name} daemon`).toEqual(digestOf(model))
  }
}
