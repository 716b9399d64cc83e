import type { NodeStatus, Round, WeightSync } from '../../node/api.js'

const PATIENCE_MS = 1000

/**
 * The model's round, if it has a contribution. Only writers look, so that watching a fleet of followers sends nothing
 * over the mesh; a writer that does not merge asks the one that does.
 */
export async function openRound(node: WeightSync, status: NodeStatus, model: string): Promise<Round | undefined> {
  if (status.role !== 'writer') return undefined
  const asking = node.model(model).round({ signal: AbortSignal.timeout(PATIENCE_MS) })
  const round = await asking.catch(() => undefined)
  return round?.contributions.length ? round : undefined
}
