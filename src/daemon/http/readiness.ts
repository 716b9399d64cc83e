import { printable, quote } from '../../errors.js'
import type { ModelStatus, NodeStatus } from '../../node/api.js'

function whyBehind({ seq, lag, problem, transfer }: ModelStatus): string {
  const behind = `is ${lag} ${lag === 1 ? 'version' : 'versions'} behind`
  const waiting = `is at version ${seq}, but the node is still contacting members, or a local client or mirror lacks that version`
  const state = seq === 0 ? 'has no version here yet' : lag > 0 ? behind : waiting
  const fetching = transfer ? ` Version ${transfer.seq} is being fetched.` : ''
  return `${state}.${fetching}${problem ? ` ${problem.code}: ${printable(problem.message)}` : ''}`
}

/** One line for each cause. Empty exactly when the node is ready. */
export function whyNotReady({ ready, models }: NodeStatus): string[] {
  if (ready) return []
  const all = Object.entries(models)
  if (all.length === 0) return ['This node holds no model yet.']
  const behind = all.filter(([, model]) => !model.ready)
  if (behind.length === 0) return ['A model named with --model has no version yet.']
  return behind.map(([name, model]) => `${quote(name)} ${whyBehind(model)}`)
}
