// The default testnet: one trainer, and followers that must end with its bytes.
import { percent } from '../../src/cli/format.js'
import { toJson } from '../../src/daemon/json.js'
import { formatDuration } from '../../src/daemon/setup/units.js'
import { formatBytes, hasCode } from '../../src/errors.js'
import { encodeCheckpoint } from '../../src/framing/spfc-codec.js'
import type { Published, Role } from '../../src/node/api.js'
import { type Daemon, MODEL } from './daemon.js'
import { exportFrom, fingerprintOf } from './fingerprint.js'
import type { Mesh } from './mesh.js'
import { NodeTable } from './node-table.js'
import { Random } from './random.js'
import type { Screen } from './screen.js'
import type { Series, Step } from './series.js'
import { Classifier } from './training/classifier.js'

const CATCH_UP_MS = 300_000

/** Of the nodes after the trainer. The first is a writer, because only a writer may push. */
export function syncRoles(nodes: number): Role[] {
  return Array.from({ length: nodes - 1 }, (_, at) => (at === 0 ? 'writer' : 'reader'))
}

/** Resolves once every follower that is up has acked. The user's files are taken as they are, NaN and all. */
async function publish([trainer, ...followers]: Daemon[], { source, facts }: Step): Promise<Published> {
  const waitFor = followers.filter(({ state }) => state === 'up').map(({ peer }) => peer)
  const query = { waitFor, allowNonFinite: true }
  return trainer.publish(source, facts, query).catch((error: unknown) => {
    if (!hasCode(error, 'layout_mismatch', 'shape_mismatch')) throw error
    return trainer.publish(source, facts, { ...query, newLayout: true })
  })
}

/** Returns whether the frame was refused for its damage. */
async function pushDamaged([trainer, pusher]: Daemon[], screen: Screen): Promise<boolean> {
  const payload = encodeCheckpoint({ model: MODEL, tensors: new Classifier([32], new Random(0)).tensors })
  payload[payload.length >> 1] ^= 1
  const ack = await pusher.push(trainer, payload)
  const fields = Object.entries(ack).map(([name, value]) => `  ${name}: ${toJson(value)}`)
  const story = `${pusher.name} pushed ${trainer.name} a checkpoint with one bit flipped. The ack:`
  screen.say('ack', { ack }, story, ...fields)
  return !ack.applied && ack.code === 'checksum_mismatch'
}

/** Returns whether every check passed. */
export async function runSync(mesh: Mesh, screen: Screen, series: Series): Promise<boolean> {
  const { daemons, signal } = mesh
  const victim = daemons[daemons.length - 1]
  let caption = 'Starting'
  const draw = (): void => screen.show(['', ...nodes.lines(), '', caption])
  const nodes = new NodeTable(daemons, draw)
  const began = performance.now()
  const elapsed = (since: number): string => formatDuration(performance.now() - since)

  await mesh.start()
  screen.say('training', { steps: series.length }, series.title)
  const killAfter = Math.ceil(series.length / 3)
  const restartAfter = Math.ceil((2 * series.length) / 3)
  let expected = ''
  let refused = false
  for (let at = 0; at < series.length; at++) {
    const head = await series.withStep(at, async (step) => {
      const start = performance.now()
      const version = await publish(daemons, step)
      const { seq, id, bytes, modelBytes, changedElements, acks } = version
      nodes.modelBytes = modelBytes
      const cost = `${formatBytes(bytes)} (${percent(bytes, modelBytes)} of a full copy)`
      caption = `Version ${seq}, ${step.label}: ${cost}`
      const fields = { seq, id, bytes, modelBytes, changedElements, loss: step.loss, acks: acks.length }
      screen.tick('version', fields, `${caption}, acked by ${acks.length} in ${elapsed(start)}.`)
      draw()
      if (at === series.length - 1) expected = await fingerprintOf(step.source, signal)
      return version
    })
    if (at + 1 === killAfter) {
      await victim.kill()
      screen.say('killed', { node: victim.name }, `Killed ${victim.name} with SIGKILL at version ${head.seq}.`)
    }
    if (at + 1 === restartAfter) {
      const start = performance.now()
      await victim.start()
      const { seq } = await victim.waitFor(head, CATCH_UP_MS)
      const story = `Restarted ${victim.name}. It had version ${seq} after ${elapsed(start)}.`
      screen.say('restarted', { node: victim.name, seq, pid: victim.pid }, story)
      refused = await pushDamaged(daemons, screen)
    }
  }

  const exports = await Promise.all(daemons.map(exportFrom))
  screen.show(['', ...nodes.lines(), ''])
  screen.settle()
  const failures = [
    ...exports.flatMap(({ node, fingerprint }) => (fingerprint === expected ? [] : `${node} exported other bytes.`)),
    ...(refused ? [] : ['The damaged frame was not refused for its damage.']),
  ]
  const ok = failures.length === 0
  const verdict = ok
    ? `Passed in ${elapsed(began)}: all ${daemons.length} nodes exported the trainer's weights, bit for bit.`
    : `Failed: ${failures.join(' ')}`
  screen.say('result', { ok, failures, fingerprint: expected, exports }, verdict)
  return ok
}
