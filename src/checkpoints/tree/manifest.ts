// What tensor names do not say of a model's folder. It travels as a companion file.
import { z } from 'zod'
import { WeightSyncError } from '../../errors.js'
import { matchSchema } from '../../match-schema.js'
import { parseJson } from '../json-text.js'

export const MANIFEST_FILE = 'weightsync-tree.json'

const fileSchema = z.object({
  /** Where it is written, if not where its tensors' names say. */
  path: z.string().optional(),
  /** `of` has a place in `names` for each tensor, in the order of the tensors' sorted names. */
  shards: z.object({ index: z.string(), names: z.array(z.string()), of: z.array(z.int().min(0)) }).optional(),
  /** Of its header, beyond the version's own. */
  metadata: z.record(z.string(), z.string()).optional(),
  /** Its tensors' names have wrappers' prefixes, which it is written without. */
  unwrap: z.boolean().optional(),
})

const manifestSchema = z.object({
  /** By `fileOf`. */
  files: z.record(z.string(), fileSchema),
  /** Only in what is offered for a version: it is all of a folder, so a file that it lacks is not kept. */
  whole: z.boolean().optional(),
  /** Only there too: the companions that go by `include`, though they seem to hold a secret. */
  included: z.array(z.string()).optional(),
})

export type FileFacts = z.infer<typeof fileSchema>
export type Manifest = z.infer<typeof manifestSchema>
export type Companions = ReadonlyMap<string, Uint8Array>

export function manifestIn(files: Companions | undefined): Manifest | undefined {
  const bytes = files?.get?.(MANIFEST_FILE)
  if (!bytes) return undefined
  const { data } = matchSchema(manifestSchema, parseJson(new TextDecoder().decode(bytes)))
  if (data) return data
  throw new WeightSyncError(
    'bad_argument',
    `The name ${MANIFEST_FILE} is weightsync's own. Rename that companion file.`,
  )
}

/** One that says nothing is left out. */
export function withManifest(files: Companions, manifest: Manifest | undefined): Map<string, Uint8Array> {
  const result = new Map([...files].filter(([name]) => name !== MANIFEST_FILE))
  const told = Object.entries(manifest?.files ?? {}).filter(([, facts]) => JSON.stringify(facts) !== '{}')
  if (told.length === 0 && !manifest?.whole && !manifest?.included) return result
  const text = JSON.stringify(manifestSchema.parse({ ...manifest, files: Object.fromEntries(told) }))
  return result.set(MANIFEST_FILE, new TextEncoder().encode(text))
}

/** What is stored for the version after `head`, when `replaced` are the files that it gives anew. */
export function nextManifest(head: Manifest | undefined, given: Manifest | undefined, replaced: Set<string>): Manifest {
  if (given?.whole) return { files: given.files }
  const files = new Map(Object.entries(head?.files ?? {}))
  for (const [file, facts] of files) if (replaced.has(file)) files.set(file, { ...facts, metadata: undefined })
  for (const [file, facts] of Object.entries(given?.files ?? {})) files.set(file, { ...files.get(file), ...facts })
  return { files: Object.fromEntries(files) }
}
