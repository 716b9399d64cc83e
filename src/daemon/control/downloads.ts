// The routes that send weights. None of them holds the model's lock while it writes to a client.
import { quote, WeightSyncError } from '../../errors.js'
import type { HostedModel, OpenVersion } from '../../node/daemon-api.js'
import type { Change, FiledChange } from '../../weights/patch/change.js'
import { mainTensors } from '../../weights/tensors/file-names.js'
import type { TensorSpec } from '../../weights/tensors/layout.js'
import { scanOf } from '../../weights/tensors/source.js'
import type { Call } from './call.js'
import { encodeWeights, factsOf } from './weights-body.js'

export type Held = Pick<OpenVersion, 'version' | 'source'>

/** Without `tree`, those of the main weights, which is all that a client knows of that does not ask. */
export function offered({ source }: Held, tree: boolean | undefined): readonly TensorSpec[] {
  const all = source.layout.tensors
  const main = mainTensors(all)
  const names = new Set(main.map(({ name }) => name))
  return tree || main.some(({ tiedTo }) => tiedTo !== undefined && !names.has(tiedTo)) ? all : main
}

export function changesSince(
  model: HostedModel,
  since: string | undefined,
  { version }: Held,
): Map<string, Change | FiledChange> | undefined {
  if (since === undefined) return undefined
  return since === version.id ? new Map() : model.changesBetween(since, version.id)
}

export async function sendWeights(
  call: Call,
  model: HostedModel,
  options: { at?: number | string; since?: string; files?: boolean; tree?: boolean },
): Promise<void> {
  const lease = await model.open(options.at, { signal: call.signal })
  try {
    const { source, version } = lease
    const changes = changesSince(model, options.since, lease)
    const all = offered(lease, options.tree)
    const specs = all.filter(({ name, tiedTo }) => changes?.has(tiedTo ?? name) ?? true)
    const files = options.files ? await lease.files() : undefined
    const facts = { ...factsOf(version), files, complete: specs.length === all.length }
    await call.sendBytes(encodeWeights(specs, scanOf(source).read, facts))
  } finally {
    lease.release()
  }
}

export async function sendFile(call: Call, model: HostedModel, name: string, at?: number | string): Promise<void> {
  const lease = await model.open(at, { signal: call.signal })
  const bytes = (await lease.files().finally(() => lease.release())).get(name)
  if (!bytes)
    throw new WeightSyncError('not_found', `That version has no companion file ${quote(name)}. See its "files".`)
  await call.sendBytes({ length: bytes.length, chunks: [bytes] })
}
