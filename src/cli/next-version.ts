// A checkpoint, made ready to follow a model's head.
import type { Checkpoint } from '../checkpoints/checkpoint.js'
import { unwrapName } from '../checkpoints/names.js'
import { hasCode } from '../errors.js'
import { MAX_METADATA_BYTES } from '../history/records/model-records.js'
import { fileOf, MAIN } from '../weights/tensors/file-names.js'
import { nameByPosition, orderTrap } from '../weights/tensors/fit.js'
import { Layout, type TensorSpec } from '../weights/tensors/layout.js'
import { call, modelPath } from './client.js'
import type { Context } from './context.js'
import { type ReadingOptions, withCheckpoint } from './weights-input.js'

function withMain(checkpoint: Checkpoint, facts: Checkpoint['manifest']['files'][string]): Checkpoint {
  const { manifest } = checkpoint
  const files = { ...manifest.files, [MAIN]: { ...manifest.files[MAIN], ...facts } }
  return { ...checkpoint, manifest: { ...manifest, files } }
}

/** A head that has wrappers' prefixes keeps them, for its followers' sake. Its folder is written without them. */
export function wrappedAs(head: readonly TensorSpec[], checkpoint: Checkpoint): Checkpoint {
  const { layout } = checkpoint
  const wrapped = head.filter(({ name }) => fileOf(name) === MAIN && !layout.get(name) && layout.get(unwrapName(name)))
  if (wrapped.length === 0) return checkpoint
  const theirs = new Map(wrapped.map(({ name }) => [unwrapName(name), name]))
  const rename = (name: string): string => theirs.get(name) ?? name
  const specs = layout.tensors.map((spec) => ({
    ...spec,
    name: rename(spec.name),
    tiedTo: spec.tiedTo && rename(spec.tiedTo),
  }))
  return {
    ...withMain(checkpoint, { unwrap: true }),
    layout: new Layout(specs),
    read: (name, ...range) => checkpoint.read(layout.get(name) ? name : unwrapName(name), ...range),
  }
}

/** The largest values of a header that is too large for a version's record go into the manifest. */
export function withSmallMetadata(checkpoint: Checkpoint, added: Record<string, string> = {}): Checkpoint {
  const sizeOf = (value: unknown): number => Buffer.byteLength(JSON.stringify(value))
  let room = MAX_METADATA_BYTES - sizeOf(Object.entries(added))
  const [small, large]: [string, string][][] = [[], []]
  for (const entry of Object.entries(checkpoint.metadata).sort((a, b) => a[1].length - b[1].length)) {
    room -= sizeOf(entry) + 1
    ;(room >= 0 ? small : large).push(entry)
  }
  if (large.length === 0) return checkpoint
  return { ...withMain(checkpoint, { metadata: Object.fromEntries(large) }), metadata: Object.fromEntries(small) }
}

async function headOf(context: Context, model: string): Promise<TensorSpec[] | undefined> {
  return (await call<{ tensors: TensorSpec[] }>(context, `GET ${modelPath(model, 'layout')}`, { slow: true })).tensors
}

/** As `withCheckpoint`, under the names of the model's head where it has none of its own, or had other ones. */
export async function withCheckpointFor<T>(
  context: Context,
  model: string,
  path: string,
  options: ReadingOptions & { newLayout?: boolean },
  use: (checkpoint: Checkpoint) => Promise<T>,
): Promise<T> {
  // The file's own faults are told first, and the upload meets any other again.
  const head = await headOf(context, model).catch((error) => {
    if (hasCode(error, 'aborted')) throw error
    return undefined
  })
  const { newLayout } = options
  return withCheckpoint(context, path, { ...options, head: newLayout ? undefined : head }, (checkpoint) => {
    if (!head || newLayout) return use(checkpoint)
    if (checkpoint.format !== 'spfc1') return use(wrappedAs(head, checkpoint))
    const trap = orderTrap(head)
    if (trap) checkpoint.notes.push(`warning: ${trap}`)
    return use({ ...checkpoint, ...nameByPosition(checkpoint, head) })
  })
}
