// How much a publisher uploads to 15 followers, and how much a transfer that was killed fetches again.
// Usage: node dist/bench/mesh/spread.js [spread|resume]
import { join } from 'node:path'
import { setTimeout as delay } from 'node:timers/promises'
import { check, MIB, MODEL, randomModel, scratchDir, secondsSince, show, until } from './common.js'
import { allHold, converged, Daemon, LOOPBACK } from './daemon.js'

const BYTES = 64 * MIB
const FOLLOWERS = 15
const dir = scratchDir()
const share = (bytes: number): number => Number((bytes / BYTES).toFixed(3))

async function spread(): Promise<void> {
  const publisher = await new Daemon(join(dir, 'publisher')).start(...LOOPBACK)
  const ticket = await publisher.invite()
  const followers = Array.from({ length: FOLLOWERS }, (_, index) => new Daemon(join(dir, `follower-${index}`)))
  const all = [publisher, ...followers]
  const traffic = (): Promise<{ sent: number; received: number }[]> =>
    Promise.all(all.map(async (daemon) => (await daemon.status()).traffic))

  async function measure(scenario: string, start: number, before: { sent: number; received: number }[]): Promise<void> {
    const seconds = secondsSince(start)
    const [own, ...others] = (await traffic()).map(({ sent, received }, index) => ({
      sent: share(sent - (before[index]?.sent ?? 0)),
      received: share(received - (before[index]?.received ?? 0)),
    }))
    const most = (key: 'sent' | 'received'): number => Math.max(...others.map((each) => each[key]))
    const problems = all.flatMap((daemon) => daemon.problems)
    show({ scenario, seconds, copies: own.sent, mostSent: most('sent'), mostReceived: most('received'), problems })
    check(`${scenario}: the publisher uploaded ${own.sent} copies, of at most 2.5`, own.sent <= 2.5)
  }

  const first = await publisher.publish(randomModel(BYTES))
  let start = performance.now()
  await Promise.all(followers.map((daemon) => daemon.start(...LOOPBACK, '--join', ticket, '--join-timeout', '2m')))
  await converged(all, first, 300)
  await measure('all join at once', start, [])

  await until('all are known to be online', 60, async () => (await publisher.status()).peers.every((p) => p.online))
  const before = await traffic()
  const tensors = new Map([...randomModel(BYTES).values()].map((tensor) => ['renamed', tensor]))
  start = performance.now()
  const { acks } = await publisher.publish(tensors, { newLayout: true, wait: true })
  await measure('a formed mesh', start, before)
  check(`all ${FOLLOWERS} acked`, acks.filter(({ applied }) => applied).length === FOLLOWERS)
  check('all serve the published bits', await allHold(followers, tensors))
  await Promise.all(all.map((daemon) => daemon.stop()))
}

async function resume(): Promise<void> {
  // The cap makes the transfer slow enough to be caught at 90%.
  const source = await new Daemon(join(dir, 'source')).start(...LOOPBACK, '--max-upload-rate', '4MiB/s')
  const tensors = randomModel(BYTES)
  const version = await source.publish(tensors)
  const follower = await new Daemon(join(dir, 'killed')).start(...LOOPBACK, '--join', await source.invite())
  let killedAt = 0
  let stored = 0
  while (killedAt < 0.9) {
    await delay(100)
    const { models, traffic } = await follower.status()
    const model = models[MODEL]
    killedAt = share(traffic.received)
    if (model?.id) throw new Error('The transfer ended before it could be killed.')
    stored = share(model?.transfer?.done ?? 0)
  }
  await follower.stop('SIGKILL')
  await follower.start()
  await converged([follower], version, 120)
  const fetched = share((await follower.status()).traffic.received)
  show({ scenario: 'resume', killedAt, stored, fetched })
  check(`killed at ${killedAt}, it fetched ${fetched} after the restart, of at most 0.15`, fetched <= 0.15)
  check('it serves the published bits', await allHold([follower], tensors))
  await Promise.all([source.stop(), follower.stop()])
}

if (process.argv[2] !== 'resume') await spread()
if (process.argv[2] !== 'spread') await resume()
