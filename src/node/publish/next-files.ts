// The companion files of the next version.

import { posix } from 'node:path'
import { checkCompanions } from '../../checkpoints/companions.js'
import { about } from '../../checkpoints/refusals.js'
import { secretIn } from '../../checkpoints/secrets.js'
import { castConfigs, isConfig } from '../../checkpoints/tree/config-dtype.js'
import {
  type Companions,
  MANIFEST_FILE,
  manifestIn,
  nextManifest,
  withManifest,
} from '../../checkpoints/tree/manifest.js'
import { planFolder } from '../../checkpoints/tree/plan.js'
import { checkCompanion } from '../../checkpoints/whole/formats.js'
import { hasCode, quote, WeightSyncError } from '../../errors.js'
import type { PieceReader } from '../../history/content/payload.js'
import type { VersionRecord } from '../../history/records/model-records.js'
import { sha256, sortBy } from '../../history/records/record.js'
import type { PieceStore } from '../../history/store/piece-store.js'
import type { Reservation } from '../../history/store/reservation.js'
import type { CastDType } from '../../weights/tensors/cast.js'
import { filesOf } from '../../weights/tensors/file-names.js'
import type { Layout } from '../../weights/tensors/layout.js'
import type { PublishOptions } from '../api.js'
import type { Proposal } from './proposal.js'

interface Next {
  /** The version's tensors, and those of them that were given. */
  layout: Layout
  given: Layout
  dtype: CastDType | undefined
}

type Stored = VersionRecord['files']

function readKept({ name, ...piece }: Stored[number], read: PieceReader): Promise<Uint8Array> {
  return read(piece).catch((cause: unknown) => {
    if (!hasCode(cause, 'damaged')) throw cause
    const message = `The new version would keep ${quote(name)}, of which no member that is online has a sound copy.`
    throw new WeightSyncError('damaged', `${message} Publish the model's folder again.`, {
      cause,
      details: { kept: name },
    })
  })
}

/** A program's files pass the checks that a folder's do. Those that the head has have passed them. */
async function checkGiven(files: Companions, stored: Stored, included: string[] = []): Promise<void> {
  for (const [name, bytes] of files) {
    if (name === MANIFEST_FILE || stored.some((file) => file.name === name && file.hash === sha256(bytes))) continue
    await about(name, () => checkCompanion(name, bytes))
    const kind = included.includes(name) ? undefined : secretIn(bytes, posix.basename(name))
    if (kind === undefined) continue
    const remedy = 'Take it out, or to let every member read it, publish a folder with --include and its exact path.'
    throw new WeightSyncError('bad_argument', `The file ${quote(name)} seems to hold ${kind}. ${remedy}`)
  }
}

/** Throws if the version could not be written as a folder. */
export async function nextFiles(
  stored: Stored,
  read: PieceReader,
  { layout, given, dtype }: Next,
  { files, keepFiles = !files }: Pick<PublishOptions, 'files' | 'keepFiles'>,
): Promise<Pick<Proposal, 'files' | 'keptFiles'>> {
  const offered = manifestIn(files)
  await checkGiven(files ?? new Map(), stored, offered?.included)
  const kept = stored.filter(({ name }) => (name === MANIFEST_FILE ? !offered?.whole : keepFiles && !files?.has(name)))
  const isRewritten = (name: string): boolean => name === MANIFEST_FILE || (dtype !== undefined && isConfig(name))
  const old = new Map<string, Uint8Array>()
  for (const file of kept) if (isRewritten(file.name)) old.set(file.name, new Uint8Array(await readKept(file, read)))

  const manifest = nextManifest(manifestIn(old), offered, filesOf(given.tensors))
  const fresh = withManifest(new Map([...old, ...(files ?? [])]), manifest)
  const keptFiles = kept.filter(({ name }) => !isRewritten(name))
  planFolder(layout, [...fresh.keys(), ...keptFiles.map(({ name }) => name)], manifest)
  return { files: dtype ? castConfigs(fresh, dtype) : fresh, keptFiles }
}

/** No version is signed with a file that is known to be lost, since nobody could fetch that version or any after it. */
export async function storeFiles(
  files: NonNullable<Proposal['files']>,
  beside: Stored | undefined,
  { pieces, reservation, read }: { pieces: Pick<PieceStore, 'has'>; reservation: Reservation; read: PieceReader },
): Promise<Stored> {
  const [kept, fresh] = Array.isArray(files) ? [files, []] : [beside ?? [], [...files]]
  const sizes = fresh.map(([name, { length }]) => ({ name, size: length }))
  checkCompanions([...sizes, ...kept].map(({ name, size }) => [name, size]))
  await reservation.expect(kept)
  for (const file of kept) if (!pieces.has(file.hash)) await readKept(file, read)
  const stored = [...kept]
  for (const [name, bytes] of fresh) stored.push({ name, ...(await reservation.add(new Uint8Array(bytes))) })
  return sortBy(stored, ({ name }) => name)
}
