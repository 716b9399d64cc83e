// Meshes in the states that an operator has to be told of.
import { expect } from 'vitest'
import { joinNode, nudge, randomModel, startNode } from '../../support/nodes.js'

export const SOON = { timeout: 30_000 }
export const ENGINE_FAILURE = 'The engine answered 500: out of memory.'

export const memberOf = (node, { peer }) => node.status().peers.find((member) => member.peer === peer)

/** Version 5 of 12 is a rollback. The canary's engine fails, `stable` has moved back, and one node is on hold. */
export async function servingFleet() {
  const trainer = await startNode({ name: 'trainer' })
  const model = trainer.model('policy')
  const tensors = randomModel(20_000)
  await model.publish(tensors)
  await model.promote('stable')
  await model.promote('canary')
  const [canary, stable, held] = await Promise.all([
    joinNode(trainer, 'reader', { name: 'canary-1', channel: 'canary' }),
    joinNode(trainer, 'reader', { name: 'serve-1', channel: 'stable' }),
    joinNode(trainer, 'reader', { name: 'eval-1' }),
  ])
  await Promise.all([canary, stable, held].map((node) => node.model('policy').waitFor(1)))
  await held.model('policy').hold()
  const engine = canary.model('policy').attach()
  engine.holds(canary.model('policy').version)
  for (let seq = 2; seq <= 12; seq++)
    await (seq === 5 ? model.rollback(3) : model.publish(nudge(tensors, seq, 0.02 + seq / 300), { step: seq * 100 }))
  await model.promote('stable', { at: 9 })
  await model.promote('stable', { at: 8 })
  await model.promote('canary')
  engine.fails(await canary.model('policy').waitFor(12), ENGINE_FAILURE)
  const seen = () => [
    memberOf(trainer, canary).faults.length,
    memberOf(trainer, stable).models.policy?.seq,
    memberOf(trainer, held).holds,
  ]
  await expect.poll(seen, SOON).toEqual([1, 8, ['policy']])
  return { trainer, canary, stable, held, engine }
}
