// Finds the one series of checkpoints under a watched path.
import { readdir } from 'node:fs/promises'
import { basename, join, parse } from 'node:path'
import { isDistributedPart } from '../../checkpoints/distributed/file-names.js'
import { isFolder } from '../../checkpoints/folder.js'
import { listNames, naming, quotePath, refusal } from '../../checkpoints/refusals.js'
import * as kinds from '../../checkpoints/tree/file-kinds.js'
import { splitAcrossRanks } from '../../checkpoints/tree/find-weights.js'
import { matcher, type Patterns } from '../../checkpoints/tree/list.js'
import { outlastsCopy } from '../../checkpoints/whole/times.js'
import { toWeightSyncError } from '../../errors.js'
import { examine, type Found } from './examine.js'
import { byAge, isNumbered, seriesOf, stepIn } from './series.js'

const UNFINISHED = /^\.|^_?te?mp|[._-](te?mp|part|partial|incomplete)\b/i
const LAST = /(^|[^a-z])(last|latest|final)([^a-z]|$)/i
/** Where verl saves a model that Transformers can load. */
const VERL = 'actor/huggingface'
/** Files that one save writes are about this close in time. */
const SAME_SAVE_MS = 500

export interface ScanOptions extends Patterns {
  /** Hears of what is passed over, and of doubts. */
  say?(line: string): void
  /** A checkpoint has been published, and the rest are taken as they come. */
  hasBegun?: boolean
  /** The step that a checkpoint's content gives. */
  stepOf?(found: Found): Promise<bigint | undefined>
}

interface Candidate {
  name: string
  stem: string
  folder: boolean
}

const isCheckpointFile = (name: string): boolean =>
  (kinds.looksLikeWeights(name) || /\.(gguf|onnx)$/i.test(name)) &&
  !kinds.SHARD.test(name) &&
  !kinds.isIndex(name) &&
  !name.startsWith('mp_rank_')

/** Any of these shows a model's own folder, however much of it is still to be written. */
const isOfAModel = (name: string): boolean =>
  /^(model_index\.json|modules\.json|unet|vae|text_encoder)$/.test(name) ||
  isDistributedPart(name) ||
  kinds.isFsdpModel(name) ||
  kinds.isLibraryFile(kinds.safetensorsName(name) ?? '')

/** In a model's own folder, only what is named as a checkpoint is one. The rest is part of that model. */
async function candidatesIn(root: string): Promise<Candidate[]> {
  const names = await readdir(root).catch((): string[] => [])
  const isModel = names.some(isOfAModel)
  const candidates: Candidate[] = []
  for (const name of names) {
    if (UNFINISHED.test(name) || (isModel && !kinds.namesACheckpoint(name))) continue
    const folder = await isFolder(join(root, name))
    const counts = folder ? /\d$/.test(name) || kinds.namesACheckpoint(name) : isCheckpointFile(name)
    if (counts) candidates.push({ name, stem: folder ? name : parse(name).name, folder })
  }
  // Exports count only where there is nothing else, and of one checkpoint in two formats, safetensors.
  const parsed = candidates.filter(({ name, folder }) => folder || kinds.looksLikeWeights(name))
  const rank = ({ name }: Candidate): number => Number(name.endsWith('.safetensors'))
  const ranked = (parsed.length > 0 ? parsed : candidates).sort((a, b) => rank(a) - rank(b))
  return [...new Map(ranked.map((each) => [`${each.folder} ${each.stem}`, each])).values()].sort((a, b) =>
    byAge(a.stem, b.stem),
  )
}

/** Includes choose among files. Among folders they do if they match one, and are otherwise for the files inside. */
function choose(
  candidates: Candidate[],
  { include = [], exclude }: Patterns,
): { chosen: Candidate[]; inner: Patterns } {
  const pathOf = ({ name, folder }: Candidate): string => (folder ? `${name}/` : name)
  const choosing = include.filter((pattern) => candidates.map(pathOf).some(matcher([pattern])))
  const [isIncluded, isExcluded] = [matcher(choosing), matcher(exclude)]
  const isFree = ({ folder }: Candidate): boolean => (folder ? choosing : include).length === 0
  return {
    chosen: candidates.filter((each) => !isExcluded(pathOf(each)) && (isFree(each) || isIncluded(pathOf(each)))),
    inner: { include: include.filter((pattern) => !choosing.includes(pattern)), exclude },
  }
}

function checkOneSeries(root: string, candidates: Candidate[]): void {
  const split = splitAcrossRanks(candidates.map(({ name }) => name))
  if (split) throw naming(root, split)
  for (const folder of [true, false]) {
    const named = candidates.filter(
      (each) => each.folder === folder && (isNumbered(each.stem) || seriesOf(each.stem) !== ''),
    )
    const series = new Map(named.map(({ name, stem }) => [seriesOf(stem), name]))
    if (series.size < 2) continue
    const names = listNames([...series.values()])
    throw naming(
      root,
      refusal(
        `it holds several series of checkpoints (${names}); choose one with --include or --exclude, as in --include 'model_*'.`,
      ),
    )
  }
}

async function examineAll(
  root: string,
  candidates: Candidate[],
  inner: Patterns,
  { say }: ScanOptions,
): Promise<(Found & Candidate)[]> {
  const found: (Found & Candidate)[] = []
  for (const candidate of candidates) {
    const own = join(root, candidate.name)
    const path = (await isFolder(join(own, VERL))) ? join(own, VERL) : own
    try {
      const numbered = isNumbered(candidate.stem)
      found.push({
        ...(await examine(path, candidate.folder ? inner : {})),
        ...candidate,
        numbered,
        step: stepIn(candidate.stem),
      })
    } catch (error) {
      const hint = path === own ? '' : " verl saves weights there if save_contents lists 'hf_model'."
      say?.(`Passing over ${quotePath(path)}: ${toWeightSyncError(error).message}${hint}`)
    }
  }
  return found
}

/** Whether `other`, which has no number in its name, comes after the newest that has. */
async function isNewer(other: Found, newest: Found, { say, stepOf }: ScanOptions): Promise<boolean> {
  const [its, theirs] = [await stepOf?.(other), (await stepOf?.(newest)) ?? newest.step]
  const [name, newestName] = [other, newest].map(({ path }) => quotePath(path))
  if (its !== undefined && theirs !== undefined) {
    if (its <= theirs) say?.(`Passing over ${name}: its step is not past that of ${newestName}.`)
    return its > theirs
  }
  const newer = other.modified >= newest.modified + (other.isModel ? 0 : SAME_SAVE_MS)
  say?.(
    `No step says whether ${name} is newer than ${newestName}. Going by their times, which a copy does not keep, it is${newer ? '' : ' not'}. To choose, pass --include or --exclude.`,
  )
  return newer
}

/** A folder that is used again may hold an older run's checkpoint, with a higher step than any of this run's. */
function checkOneRun(root: string, series: Found[]): void {
  const newest = series[series.length - 1]
  let bytes = 0
  for (const later of series
    .filter(({ modified }) => modified > newest.modified)
    .sort((a, b) => a.modified - b.modified)) {
    bytes += later.bytes
    if (!outlastsCopy(later.modified - newest.modified, bytes)) continue
    const cause = `${quotePath(newest.weights)} has the highest step, but ${quotePath(later.weights)} was written later, so it seems to hold two runs; move the older run's checkpoints away. If they are of one run, touch the first of these.`
    throw naming(root, refusal(cause))
  }
}

/** Oldest first. Throws if there is more than one series or run, or if each file is one rank's share. */
export async function scan(root: string, options: ScanOptions = {}): Promise<Found[]> {
  const { say, include, exclude } = options
  const whole = await examine(root, { include, exclude }).catch((error: Error) => error)
  const itself =
    whole instanceof Error || (whole.weights !== root && UNFINISHED.test(basename(whole.weights))) ? undefined : whole
  const candidates = await candidatesIn(root)
  const { chosen, inner } = choose(candidates, options)
  for (const { name } of candidates.filter((each) => !chosen.includes(each))) {
    say?.(`Passing over ${quotePath(join(root, name))}: --include or --exclude rules it out.`)
  }
  const found = await examineAll(root, chosen, inner, options)
  const numbered = found.filter((each) => each.numbered)
  // The folder itself counts unless a pattern chose within it, or its files are checkpoints and no library's model.
  const isRun = candidates.some(({ stem }) => isNumbered(stem) || kinds.namesACheckpoint(stem))
  const hasChosen = inner.include?.length !== (include?.length ?? 0)
  const stands = itself && !hasChosen && (itself.isModel || (!isRun && chosen.length === candidates.length))
  const own = stands && !found.some(({ weights, numbered }) => numbered && weights === itself.weights) ? [itself] : []
  if (numbered.length === 0) {
    if (own.length > 0) return own
    if (whole instanceof Error && candidates.length === 0)
      say?.(`Waiting for ${quotePath(root)}: ${naming(root, whole).message}`)
    checkOneSeries(root, found)
    return found.sort((a, b) => a.modified - b.modified)
  }

  checkOneSeries(root, numbered)
  const newest = numbered[numbered.length - 1]
  const [before, after]: Found[][] = [[], []]
  for (const other of [...found.filter((each) => !each.numbered), ...own]) {
    if (other.isModel && other.path === root) ((await isNewer(other, newest, options)) ? after : before).push(other)
    else if (!LAST.test(basename(other.path)))
      say?.(`Passing over ${quotePath(other.path)}: it is not of the numbered series.`)
    else if (await isNewer(other, newest, options)) after.push(other)
  }
  if (!options.hasBegun) checkOneRun(root, [...numbered, ...after])
  return [...before, ...numbered, ...after]
}
