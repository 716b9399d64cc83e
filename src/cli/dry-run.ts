import type { Checkpoint } from '../checkpoints/checkpoint.js'
import { planFolder } from '../checkpoints/tree/plan.js'
import { formatBytes } from '../errors.js'
import { tensorBytes } from '../weights/layout.js'
import type { Context } from './context.js'
import { count, table } from './format.js'

/** Lists a checkpoint's files as a mirror would have them, and those that stay behind. */
export function reportDryRun(
  { out }: Context,
  { layout, files: companions, manifest, leftOut, notes }: Checkpoint,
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
  out.result({ dryRun: true, files, leftOut, bytes: total }, [
    ...table([['FILE', 'GOES AS', 'SIZE'], ...files.map((file) => [file.path, file.as, formatBytes(file.bytes)])], [2]),
    ...(leftOut.length > 0
      ? ['', ...table([['LEFT OUT', 'WHY'], ...leftOut.map(({ path, reason }) => [path, reason])])]
      : []),
    '',
    `It would publish ${count(files.length, 'file')}, ${formatBytes(total)}. Nothing was published.`,
  ])
}
