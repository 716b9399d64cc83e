import { quote } from '../../errors.js'
import type { ModelStatus, NodeStatus } from '../../node/api.js'

export const plural = (count: number, noun: string): string => `${count} ${noun}${count === 1 ? '' : 's'}`

function whyBehind({ seq, lag, problem, transfer }: ModelStatus): string {
  const facts = [
    seq === 0 ? 'has no version here yet' : lag > 0 ? `is ${plural(lag, 'version')} behind` : `is at version ${seq}`,
    transfer && `version ${transfer.seq} is being fetched`,
    problem && `${problem.code}: ${problem.message.replace(/\.$/, '')}`,
    seq > 0 && lag === 0 && !problem && !transfer && 'a local client, mirror or hook does not hold it yet',
  ]
  return facts.filter(Boolean).join('; ')
}

/** One sentence for each cause. Empty exactly when the node is ready. */
export function whyNotReady({ ready, models }: NodeStatus): string[] {
  if (ready) return []
  const all = Object.entries(models)
  if (all.length === 0) return ['This node holds no model yet.']
  const behind = all.filter(([, model]) => !model.ready)
  if (behind.length === 0) return ['A model named with --model has no version yet.']
  return behind.map(([name, model]) => `${quote(name)} ${whyBehind(model)}.`)
}
