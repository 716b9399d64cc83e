// Decides, by names and sizes, what each file of a model's folder travels as.
import { join, posix, relative, sep } from 'node:path'
import { quote } from '../../errors.js'
import { CompanionNames, FolderNames, MAX_COMPANION_BYTES, MAX_COMPANIONS, WEIGHTS_FILE } from '../companions.js'
import { FINISH_OR_COPY, isDataFile, isRankShard, METADATA_FILE } from '../distributed/file-names.js'
import { resolveFolder } from '../folder.js'
import { readSmallFile } from '../input-file.js'
import { decodeText, isRecord, parsePythonJson } from '../json-text.js'
import { listNames, refusal } from '../refusals.js'
import {
  isCompanion,
  isIndex,
  isLibraryFile,
  looksLikeWeights,
  namesACheckpoint,
  rankShares,
  safetensorsName,
  stemOf,
} from './file-kinds.js'
import { distributedBelow, distributedIn } from './find-distributed.js'
import * as find from './find-weights.js'
import { LeftOut, type Why } from './left-out.js'
import { type Entry, type Listed, listFolder, matcher, type Patterns } from './list.js'
import { MANIFEST_FILE } from './manifest.js'

/** A file of unknown kind that is larger may well be weights, and is worth deltas. */
const SMALL_BYTES = 2 ** 20

export interface SurveyOptions extends Patterns {
  /** The model has main weights, so a PyTorch file under an unusual name is those, whatever stands beside it. */
  hasMain?: boolean
  /** That PyTorch file has turned out to be of a format that is not parsed. */
  unparsed?: boolean
}

export interface Survey {
  folder: string
  main?: find.WeightsFile
  others: find.WeightsFile[]
  bytes: string[]
  companions: string[]
  left: LeftOut
  notes: string[]
}

/** When there are too many companions, those of a known kind, nearest the top and then the smallest are kept. */
function sortLoose(loose: Listed[], left: LeftOut): Pick<Survey, 'bytes' | 'companions'> {
  const [bytes, companions]: string[][] = [[], []]
  const [folderNames, companionNames] = [new FolderNames(), new CompanionNames()]
  const rank = ({ name, path }: Entry): number => (isCompanion(name) ? 0 : 100) + path.split('/').length
  let room = MAX_COMPANION_BYTES
  for (const entry of loose.toSorted((a, b) => rank(a) - rank(b) || a.size - b.size)) {
    const { path, name, size, included, stray } = entry
    const isSmall = isCompanion(name) || (!find.isWeights(entry) && size <= SMALL_BYTES)
    const fits = size <= room && companions.length < MAX_COMPANIONS - 1
    if (stray) left.add('link', path)
    else if (isSmall && !fits && !included) left.add('size', path)
    else if (folderNames.claim(path) || (isSmall && companionNames.claim(path))) left.add('name', path)
    else if (isSmall && fits) {
      companions.push(path)
      room -= size
    } else bytes.push(path)
  }
  return { bytes: bytes.sort(), companions: companions.sort() }
}

/** A Diffusers pipeline names its parts, and is saved one part after another. */
async function checkPipeline(
  { folder, others, bytes, companions }: Survey,
  isExcluded: (path: string) => boolean,
): Promise<void> {
  if (!companions.includes('model_index.json')) return
  const index = parsePythonJson(decodeText(await readSmallFile(join(folder, 'model_index.json'), MAX_COMPANION_BYTES)))
  if (!isRecord(index)) throw refusal('its model_index.json is cut short or is not valid JSON; save it again.')
  const weights = [...others.map(({ path }) => path), ...bytes]
  const lacking = Object.entries(index).flatMap(([part, value]) => {
    if (part.startsWith('_') || !Array.isArray(value) || typeof value[0] !== 'string' || isExcluded(`${part}/`))
      return []
    const needed = companions.includes(`${part}/config.json`) ? weights : [...weights, ...companions]
    return needed.some((path) => path.startsWith(`${part}/`)) ? [] : `${part}/`
  })
  if (lacking.length === 0) return
  throw refusal(
    `its model_index.json needs ${listNames(lacking)}, which is missing, has no weights or is a link; let its writer finish, or pass --include to follow a link, or --exclude to do without.`,
  )
}

function noWeights(left: LeftOut, entries: Entry[]): Error {
  const names = [...entries.map(({ path }) => path), ...left.all.map(({ path }) => path)]
    .filter((name) => !name.startsWith('.'))
    .sort()
  if (left.all.some(({ path }) => path === METADATA_FILE) && !names.some(isDataFile)) {
    return refusal(`it has the metadata of a distributed checkpoint, but no .distcp file; ${FINISH_OR_COPY}.`)
  }
  const holds = names.length === 0 ? 'it is empty' : `it holds no weights, only ${listNames(names)}`
  return refusal(`${holds}; give a checkpoint's own file or folder.`)
}

/** A PyTorch or SPFC checkpoint is the main weights if the top holds no other. */
async function unusualMain(
  finding: find.Finding,
  entries: Entry[],
  { hasMain, unparsed }: SurveyOptions,
): Promise<find.WeightsFile | undefined> {
  const main = unparsed ? undefined : await find.findUnusual(finding, entries)
  if (!main) return undefined
  const isRival = (entry: Entry): boolean =>
    entry.path === 'model_index.json' ||
    (entry.folder === '' && find.isWeights(entry) && stemOf(entry.name) !== stemOf(main.source))
  if (!hasMain && entries.some(isRival)) return undefined
  if (!main.source.endsWith('.spfc')) {
    finding.notes.push(
      `${quote(main.source)} is rebuilt as ${WEIGHTS_FILE}. To send it byte for byte, name it with --include.`,
    )
  }
  return main
}

/** Beside a model, weights that are named as a checkpoint, or as a rank's share, are no part of it. */
function withoutOtherCheckpoints(entries: Listed[], model: find.WeightsFile[], left: LeftOut): Listed[] {
  const parts = new Set(model.flatMap(({ source, parts }) => [source, ...parts]))
  const shares = new Set(rankShares(entries.map(({ path }) => path)))
  return entries.filter((entry) => {
    const { path, name, included } = entry
    const isOther =
      find.isWeights(entry) && !included && !parts.has(path) && (namesACheckpoint(name) || shares.has(path))
    if (isOther) left.add('checkpoint', path)
    return !isOther
  })
}

/**
 * A distributed checkpoint yields to parsed files at the top. One in a subfolder yields to any weights, but for PyTorch
 * files in other subfolders, where trainers keep each rank's state.
 */
async function distributedMain(
  finding: find.Finding,
  entries: Entry[],
  files: find.WeightsFile[],
): Promise<find.WeightsFile | undefined> {
  if (files.some(({ path }) => !path.includes('/'))) return undefined
  const hasOthers = entries.some(
    (entry) =>
      !isRankShard(entry.name) && find.isWeights(entry) && (entry.folder === '' || !looksLikeWeights(entry.name)),
  )
  return (await distributedIn(finding, '')) ?? (files.length > 0 || hasOthers ? undefined : distributedBelow(finding))
}

/**
 * Ranks' shards never travel as files. Beside a distributed checkpoint, PyTorch files hold the rest of the trainer's
 * state, as Lightning's meta.pt does.
 */
function withoutDistributed(entries: Listed[], main: find.WeightsFile | undefined, left: LeftOut): Listed[] {
  const parts = new Set(main?.parts)
  if (main) left.remove(new Set([...parts, `${posix.dirname(main.source)}/`]))
  const reasonAgainst = ({ path, name, included }: Entry): Why | undefined => {
    if (isRankShard(name)) return 'ranks'
    if (!main || included) return undefined
    if (path.startsWith('consolidated/')) return 'copy'
    return looksLikeWeights(name) && safetensorsName(name) === undefined ? 'state' : undefined
  }
  return entries.filter((entry) => {
    if (parts.has(entry.path)) return false
    const why = reasonAgainst(entry)
    if (why) left.add(why, entry.path)
    return !why
  })
}

export async function surveyFolder(given: string, options: SurveyOptions = {}): Promise<Survey> {
  const { folder, weights } = await resolveFolder(given)
  const finding: find.Finding = { root: folder, left: new LeftOut(), notes: [], isExcluded: matcher(options.exclude) }
  const { left, notes } = finding
  const pointed = weights && relative(folder, weights).replaceAll(sep, '/')
  const tag = pointed && `${posix.dirname(pointed)}/`
  const listed = await listFolder(folder, options, (why, path) => path !== tag && left.add(why, path))
  let entries = listed.filter(
    ({ path }) => path !== MANIFEST_FILE && path !== pointed && !(tag && path.startsWith(tag)),
  )

  let files = await find.findParsed(finding, entries)
  const atTop = files.filter(({ path }) => !path.includes('/'))
  let main = await (pointed ? find.pointedAt(finding, pointed) : distributedMain(finding, entries, files))
  entries = withoutDistributed(entries, pointed ? undefined : main, left)
  if (!pointed && !main && atTop.length === 0) main = await unusualMain(finding, entries, options)
  if (main) files = [main, ...files.filter(({ path }) => path !== WEIGHTS_FILE)]

  entries = find.withoutCopies(finding, entries, files)
  if (main || atTop.some(({ path }) => isLibraryFile(path))) {
    const model = files.filter((file) => file === main || isLibraryFile(file.source) || isIndex(file.source))
    entries = withoutOtherCheckpoints(entries, model, left)
  }
  const remaining = new Set(entries.map(({ path }) => path))
  files = files.filter((file) => file === main || remaining.has(file.source))
  const taken = new Set([
    ...files.flatMap(({ source, parts }) => [source, ...parts]),
    ...left.all.map(({ path }) => path),
  ])
  const loose = entries.filter(({ path }) => !taken.has(path))
  find.checkOneWholeModel(loose, files)
  main ??= find.chooseMain(files, loose, new Set(entries.flatMap(({ path, included }) => (included ? path : []))))

  const survey = { folder, main, others: files.filter((file) => file !== main), ...sortLoose(loose, left), left, notes }
  const sent = new Set(survey.bytes)
  if (files.length === 0 && !loose.some((entry) => sent.has(entry.path) && (find.isWeights(entry) || entry.included))) {
    throw noWeights(left, entries)
  }
  await checkPipeline(survey, finding.isExcluded)
  return survey
}
