import { readSmallFile } from '../../checkpoints/input-file.js'
import { decodeText } from '../../checkpoints/json-text.js'
import { about, listNames } from '../../checkpoints/refusals.js'
import { writeStaged } from '../../checkpoints/staging.js'
import { quote, WeightSyncError } from '../../errors.js'
import { attestedLayout, checkAttested, MAX_ATTESTATION_BYTES } from '../../history/verify/attestation.js'
import { type Verification, verifyFolder } from '../../history/verify/verify-folder.js'
import { defaultMemory } from '../../node/runtime/env.js'
import { systemEnv } from '../../node/runtime/system-env.js'
import { defaultThreads, ThreadPool } from '../../node/runtime/thread-pool.js'
import { nameVersion } from '../../node/sinks/sink.js'
import { fileOf, filesOf, MAIN } from '../../weights/tensors/file-names.js'
import { Layout } from '../../weights/tensors/layout.js'
import type { Context } from '../context.js'
import { count, localTime, table } from '../format.js'
import { wrappedAs } from '../next-version.js'
import { type ReadingOptions, withCheckpoint } from '../weights-input.js'

interface VerifyOptions extends ReadingOptions {
  from?: string
  to?: string
  attest?: string
  against?: string
  mesh?: string
  maxMemory?: number
}

function lines({ ok, model, version, counts, problems, repairable }: Verification): string[] {
  const { records, rebuilt, snapshots, merges } = counts
  return [
    `Checked ${count(records, 'signed record')}, rebuilt ${count(rebuilt, 'version')}, read ${count(snapshots, 'snapshot')} and repeated ${count(merges, 'merge')}.`,
    ...repairable.map((file) => `${quote(file)} has one damaged copy of two. The daemon mends it when it next starts.`),
    ...problems.map(({ message }) => message),
    ...(ok ? [`${quote(model)} is sound up to ${nameVersion(version)}.`] : []),
  ]
}

async function verifyHistory({ dir, out, signal }: Context, model: string, options: VerifyOptions): Promise<void> {
  const onProgress = (done: number, total: number): void => out.progress({ phase: 'wait', done, total }, 'Rebuilding')
  const { from, to, attest, maxMemory = defaultMemory(systemEnv) } = options
  const threads = new ThreadPool(defaultThreads(maxMemory))
  const { attestation, ...found } = await verifyFolder(dir, model, {
    workers: threads.host().workers,
    from,
    to,
    maxMemory,
    attest: !!attest,
    signal,
    onProgress,
  }).finally(() => threads.close())
  const report = lines(found)
  if (attest && attestation) {
    const bytes = Buffer.from(`${JSON.stringify(attestation, null, 2)}\n`)
    await writeStaged(async (create) => {
      await (await create(attest)).write(bytes, 0)
    })
    report.push(`Wrote ${quote(attest)}. Anyone can check weights against it:`)
    report.push(`  weightsync verify WEIGHTS --against ${quote(attest)} --mesh ${found.mesh}`)
  }
  out.result({ ...found, ...(attestation && { attestation: attest, fingerprint: attestation.fingerprint }) }, report)
  if (found.ok) return
  out.note(
    `error: Found ${count(found.problems.length, 'problem')}${attest ? ', and so attested nothing' : ''}. [damaged]`,
  )
  process.exitCode = 1
}

async function verifyWeights(
  context: Context,
  path: string,
  file: string,
  mesh: string,
  options: ReadingOptions,
): Promise<void> {
  const { out, signal } = context
  const document = Buffer.from(decodeText(await about(file, () => readSmallFile(file, MAX_ATTESTATION_BYTES))))
  const onBytes = (done: number, total: number): void => out.progress({ phase: 'read', done, total })
  // What is wrong with the attestation is said by the check itself.
  const head = (await attestedLayout(document, mesh.trim()).catch(() => undefined))?.tensors ?? []
  const attested = await withCheckpoint(context, path, { ...options, head, isLocal: true }, (checkpoint) => {
    const { layout, read } = wrappedAs(head, checkpoint)
    const covered = filesOf(head).add(MAIN)
    const others = [...filesOf(layout.tensors)].filter((file) => !covered.has(file))
    if (others.length > 0) out.note(`The attestation does not cover ${listNames(others)}.`)
    const weights = { layout: new Layout(layout.tensors.filter(({ name }) => covered.has(fileOf(name)))), read }
    return checkAttested(document, mesh.trim(), weights, { signal, onBytes })
  })
  out.result({ ok: true, ...attested }, [
    `${quote(path)} is exactly ${nameVersion(attested.version)} of ${quote(attested.model)}.`,
    ...table([
      ['Signed by', attested.author],
      ['Attested by', `${attested.attester} (a ${attested.attesterRole})`],
      ['Attested at', localTime(attested.time)],
      ['Mesh', attested.mesh],
    ]),
  ])
}

export function verify(context: Context, subject: string, options: VerifyOptions): Promise<void> {
  const { against, mesh } = options
  if (against === undefined && mesh === undefined) return verifyHistory(context, subject, options)
  if (against !== undefined && mesh !== undefined) return verifyWeights(context, subject, against, mesh, options)
  const message =
    'Give both --against FILE and --mesh ID. Take the id from "weightsync status" on a member that you trust.'
  throw new WeightSyncError('bad_argument', message)
}
