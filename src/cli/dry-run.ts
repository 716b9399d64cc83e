import type { Checkpoint } from '../checkpoints/checkpoint.js'
import { planFolder } from '../checkpoints/tree/plan.js'
import { formatBytes, hasCode, quote } from '../errors.js'
import { counterparts } from '../history/content/aligned.js'
import { parseBase } from '../history/records/base.js'
import type { NodeStatus, Version, VersionRef } from '../node/api.js'
import { nameVersion } from '../node/sinks/sink.js'
import { Layout, type TensorSpec, tensorBytes } from '../weights/tensors/layout.js'
import { call, modelPath } from './client.js'
import type { Context } from './context.js'
import { count, table } from './format.js'

interface BasePreview extends VersionRef {
  model: string
  /** How many of the checkpoint's untied tensors it has too. */
  sharedTensors: number
}

/** Fails where the publish would. Gives nothing, and says why, if the base cannot be looked at or need not be. */
export async function previewBase(
  context: Context,
  model: string,
  text: string,
  layout: Layout,
): Promise<BasePreview | undefined> {
  const status = await call<NodeStatus>(context, 'GET status').catch((error: unknown) =>
    hasCode(error, 'no_daemon') ? undefined : Promise.reject(error),
  )
  const isHeld = (name: string): boolean => (status?.models[name]?.seq ?? 0) > 0
  if (!status || isHeld(model)) {
    const why = status
      ? `${quote(model)} has a version already, so the base counts only if the layout changes.`
      : 'The base was not checked, since no daemon is running.'
    return void context.out.note(why)
  }
  const base = parseBase(text, isHeld)
  const { version, tensors } = await call<{ version: Version; tensors: TensorSpec[] }>(
    context,
    `GET ${modelPath(base.model, 'layout')}`,
    { query: { at: base.version }, slow: true },
  )
  const sharedTensors = counterparts(layout, new Layout(tensors)).size
  return { model: base.model, seq: version.seq, id: version.id, sharedTensors }
}

/** Lists a checkpoint's files as a mirror would have them, and those that stay behind. */
export function reportDryRun(
  { out }: Context,
  { layout, files: companions, manifest, leftOut, notes }: Checkpoint,
  base?: BasePreview,
): void {
  const { weights, bytes } = planFolder(layout, companions.keys(), manifest)
  const files = [
    ...weights.flatMap(({ shards }) =>
      [...shards].map(([path, tensors]) => ({
        path,
        as: count(tensors.length, 'tensor'),
        bytes: tensors.reduce((sum, spec) => sum + (spec.tiedTo === undefined ? tensorBytes(spec) : 0), 0),
      })),
    ),
    ...bytes.map(({ path, tensor }) => ({ path, as: 'bytes', bytes: tensorBytes(tensor) })),
    ...[...companions].map(([path, { length }]) => ({ path, as: 'companion', bytes: length })),
  ].sort((a, b) => (a.path < b.path ? -1 : 1))
  const total = files.reduce((sum, file) => sum + file.bytes, 0)
  out.note(...notes.filter((note) => leftOut.length === 0 || !note.startsWith('Left out "')))
  out.result({ dryRun: true, files, leftOut, bytes: total, base }, [
    ...table([['FILE', 'GOES AS', 'SIZE'], ...files.map((file) => [file.path, file.as, formatBytes(file.bytes)])], [2]),
    ...(leftOut.length > 0
      ? ['', ...table([['LEFT OUT', 'WHY'], ...leftOut.map(({ path, reason }) => [path, reason])])]
      : []),
    '',
    ...(base
      ? [
          `The base, ${nameVersion(base)} of ${quote(base.model)}, has ${count(base.sharedTensors)} of the ${count(layout.owners.length, 'tensor')}.`,
        ]
      : []),
    `It would publish ${count(files.length, 'file')}, ${formatBytes(total)}. Nothing was published.`,
  ])
}
