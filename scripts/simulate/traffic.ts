// node dist/scripts/simulate/traffic.js [MEMBERS...]: what one version costs a node, in a mesh with no faults.
import '../../src/node/libp2p/node20.js'
import { plainMember } from './plan.js'
import { verifyEachSignatureOnce } from './signatures.js'
import { stepFrom, Trainer } from './trainer.js'
import { World } from './world.js'

const MODEL = { name: 'm', bytes: 256 * 1024, density: 0.01, metadataBytes: 0 }
/** Long enough for every member of 300 to report a change. */
const WINDOW_MS = 20_000
const JOINING_AT_ONCE = 30

async function measure(size: number): Promise<void> {
  const world = new World(size)
  const { timeline, traffic, truth, random } = world
  const perNode = (label: string): void => {
    const kinds = [...traffic].sort(([, a], [, b]) => b.bytes - a.bytes)
    const all = kinds.reduce(
      (sum, [, kind]) => ({ messages: sum.messages + kind.messages, bytes: sum.bytes + kind.bytes }),
      { messages: 0, bytes: 0 },
    )
    const parts = [['all', all] as const, ...kinds].map(
      ([kind, { messages, bytes }]) =>
        `${kind} ${(messages / size).toFixed(1)} (${(bytes / size / 1000).toFixed(1)} kB)`,
    )
    console.log(`${size} members, ${label}: ${parts.join(', ')}`)
    traffic.clear()
  }
  await world.run(async () => {
    const { node } = await world.join(plainMember('writer'))
    let weights = new Trainer(MODEL, random).step()
    const publish = async (): Promise<number> => {
      weights = stepFrom(weights, MODEL.density, random)
      const published = await node
        ?.model(MODEL.name)
        .publish(weights, { waitFor: world.members.length - 1, metadata: { tag: truth.willPublish(weights) } })
      return published?.bytes ?? 0
    }
    await publish()
    while (world.members.length < size)
      await Promise.all(
        Array.from({ length: Math.min(JOINING_AT_ONCE, size - world.members.length) }, () =>
          world.join(plainMember('reader')),
        ),
      )
    await timeline.sleep(3 * WINDOW_MS)
    traffic.clear()
    await timeline.sleep(WINDOW_MS)
    perNode('messages that a node sends in 20 s of idling')
    const began = timeline.now
    const bytes = await publish()
    const tookMs = timeline.now - began
    await timeline.sleep(WINDOW_MS - tookMs)
    perNode(`in 20 s with a version of ${bytes} bytes, acked by all in ${(tookMs / 1000).toFixed(2)} s`)
  })
  if (world.journal.failure) throw new Error(world.journal.failure.message)
}

verifyEachSignatureOnce()
for (const size of process.argv.length > 2 ? process.argv.slice(2).map(Number) : [30, 300]) await measure(size)
