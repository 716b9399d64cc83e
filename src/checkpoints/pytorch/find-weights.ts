// Finds the model's weights among everything else that a training script saved.
import { quote } from '../../errors.js'
import { MAX_TENSORS } from '../../weights/tensors/layout.js'
import { listNames, refusal } from '../refusals.js'
import { overLimit } from './pickle.js'
import { argsOf, attributesOf, calleeOf, entriesOf, itemsOf, PyObject, type PyValue } from './python-values.js'
import { type TorchTensor, tensorOf } from './torch-tensor.js'

/** In order of preference. */
const USUAL_KEYS = ['module', 'state_dict', 'model', 'model_state_dict']
/** The key that names the top level. */
const TOP = '.'
const TRAINING_STATE = /optim|schedul|scaler|(^|_)(rng|random|loss|losses)(_|$)|^(callbacks|loops)$|_extra_state$/i
const SEARCH_DEPTH = 4
const MAX_DEPTH = 100
/** Objects can be reached by exponentially many paths, so the walk is bounded, and not only the pickle. */
const MAX_STEPS = 40_000_000

/** A small file gets less than the greatest limits, or a few hundred bytes could cost seconds. */
function limitsFor(fileBytes: number): { steps: number; tensors: number } {
  return {
    steps: Math.min(MAX_STEPS, 500_000 + 8 * fileBytes),
    tensors: Math.min(MAX_TENSORS, 5000 + Math.floor(fileBytes / 8)),
  }
}

type Member = [key: string, value: PyValue]

interface Place {
  keys: string[]
  value: PyValue
}

const nameOfPlace = ({ keys }: Place): string => (keys.length === 0 ? TOP : keys.join('.'))

/** A whole `nn.Module`, as `torch.save(model)` writes it. */
function isModule(value: PyValue): boolean {
  return attributesOf(value).has('_parameters') && attributesOf(value).has('_modules')
}

function isContainer(value: PyValue): boolean {
  if (!(value instanceof PyObject) || tensorOf(value)) return false
  return ['dict', 'list', 'tuple'].includes(value.kind) || entriesOf(value).size > 0 || isModule(value)
}

/** What holds the members of a value that is no module. Many values can share one. */
function holderOf(value: PyObject): ReadonlyMap<string, PyValue> | PyObject {
  return [entriesOf(value), attributesOf(value)].find(({ size }) => size > 0) ?? value
}

/** Keys are scanned and compared, so a very long one counts as many steps. */
const stepsFor = (key: string): number => 1 + (key.length >> 8)

class Walk {
  #steps = 0
  /** By `holderOf`. */
  readonly #hasWeights = new Map<object, boolean>()

  constructor(readonly limits: ReturnType<typeof limitsFor>) {}

  spend(steps: number): void {
    this.#steps += steps
    if (this.#steps > this.limits.steps) throw overLimit(`${this.limits.steps} nested values for a file of its size`)
  }

  /** A module's members are those that its `state_dict()` would visit, in that order. */
  members(value: PyValue): Member[] {
    if (!(value instanceof PyObject) || tensorOf(value)) return []
    let members: Member[]
    if (isModule(value)) {
      const attributes = attributesOf(value)
      const set = attributes.get('_non_persistent_buffers_set')
      const unsaved = itemsOf(argsOf(set)[0] ?? set)
      members = ['_parameters', '_buffers', '_modules'].flatMap((part) => [...entriesOf(attributes.get(part))])
      for (const [key] of members) this.spend(stepsFor(key) * (1 + unsaved.length))
      return members.filter(([key, member]) => member !== null && !unsaved.includes(key))
    }
    const holder = holderOf(value)
    if (holder instanceof PyObject) {
      // A long list of numbers, such as a loss curve, is of no interest.
      this.spend(value.items.length / 8)
      members = value.items.flatMap((item, index): Member[] => (item instanceof PyObject ? [[`${index}`, item]] : []))
    } else members = [...holder]
    this.spend(members.reduce((steps, [key]) => steps + stepsFor(key), 1))
    return members
  }

  /** Its own tensors, less counters and other training state. */
  ownWeights(value: PyValue): string[] {
    const isWeight = ([key, member]: Member): boolean => {
      const tensor = tensorOf(member)
      if (!tensor || key.includes('.')) return tensor !== undefined
      return !TRAINING_STATE.test(key) && ('fault' in tensor || tensor.shape.length > 0)
    }
    return this.members(value)
      .filter(isWeight)
      .map(([key]) => key)
  }

  #holdsWeights(value: PyObject): boolean {
    if (!isContainer(value)) return false
    const holds = this.#hasWeights.get(holderOf(value)) ?? this.ownWeights(value).length > 0
    this.#hasWeights.set(holderOf(value), holds)
    return holds
  }

  /**
   * The outermost places below this one that hold weights. What several paths lead to is searched again only if the
   * search can then go deeper: `searched` has the depth that was left, by `holderOf`.
   */
  candidates({ keys, value }: Place, depth = SEARCH_DEPTH, searched = new Map<object, number>()): Place[] {
    if (!(value instanceof PyObject) || tensorOf(value) || depth <= (searched.get(holderOf(value)) ?? 0)) return []
    searched.set(holderOf(value), depth)
    return this.members(value).flatMap(([key, member]) => {
      if (!(member instanceof PyObject) || TRAINING_STATE.test(key) || entriesOf(member).has('param_groups')) return []
      const place = { keys: [...keys, key.slice(0, 200)], value: member }
      return isModule(member) || this.#holdsWeights(member) ? [place] : this.candidates(place, depth - 1, searched)
    })
  }

  /** Goes down through the usual keys, as far as they lead to weights. */
  descend(place: Place): Place {
    if (isModule(place.value) || place.keys.length >= MAX_DEPTH) return place
    // Below the top, a dict with weights of its own is the model, whatever its parts are called.
    if (place.keys.length > 0 && this.ownWeights(place.value).length > 0) return place
    for (const key of USUAL_KEYS) {
      const inner = { keys: [...place.keys, key], value: entriesOf(place.value).get(key) ?? null }
      const holdsTensor = this.members(inner.value).some(([, member]) => tensorOf(member))
      if (isContainer(inner.value) && (holdsTensor || this.candidates(inner).length > 0)) return this.descend(inner)
    }
    return place
  }

  /** A key may itself hold dots, so the longest one that fits is taken at each level. */
  follow(place: Place, path: string): Place | undefined {
    const [key, value] =
      this.members(place.value)
        .filter(([key]) => path === key || path.startsWith(`${key}.`))
        .sort(([a], [b]) => b.length - a.length)[0] ?? []
    if (key === undefined || value === undefined) return undefined
    const inner = { keys: [...place.keys, key], value }
    return path === key ? inner : this.follow(inner, path.slice(key.length + 1))
  }
}

function chooseByKey(walk: Walk, top: Place, key: string): Place {
  const place = key === TOP ? top : walk.follow(top, key)
  if (place && (isContainer(place.value) || tensorOf(place.value))) return key === TOP ? top : walk.descend(place)
  const choices = walk.candidates(top).map(nameOfPlace)
  const remedy = choices.length > 0 ? `choose among ${listNames(choices)}` : 'leave out --key'
  throw refusal(`it has no weights under the key ${quote(key)}; ${remedy}.`, 'bad_argument')
}

function chooseUnasked(walk: Walk, top: Place, notes: string[]): Place {
  const usual = walk.descend(top)
  if (usual !== top || isModule(top.value)) return usual
  const own = walk.ownWeights(top.value)
  const nested = walk.candidates(top)
  if (nested.length === 0 || own.some((name) => name.includes('.'))) return top
  const likely = nested.filter(({ keys }) => USUAL_KEYS.includes(keys[keys.length - 1]))
  const choices = likely.length === 1 ? likely : [...(own.length > 0 ? [top] : []), ...nested]
  if (choices.length > 1) {
    const names = listNames(choices.map(nameOfPlace))
    throw refusal(`it holds several sets of weights (${names}); choose one with --key.`, 'bad_argument')
  }
  notes.push(`Took the weights under ${quote(nameOfPlace(choices[0]))}.`)
  return choices[0]
}

/** Nested dicts and modules give names joined by dots. At the top level, a nested dict is another set of weights. */
function collect(walk: Walk, { keys, value }: Place, notes: string[]): [string, TorchTensor][] {
  const lone = tensorOf(value)
  if (lone) return [[keys.at(-1) ?? '0', lone]]
  const tensors: [string, TorchTensor][] = []
  const skipped: string[] = []
  const nested = keys.length > 0 || isModule(value)
  const visit = (container: PyValue, prefix: string, depth: number): void => {
    if (depth > MAX_DEPTH) throw overLimit(`${MAX_DEPTH} levels around a tensor, or holds itself`)
    for (const [key, member] of walk.members(container)) {
      const name = prefix + key
      walk.spend(name.length / 8)
      const tensor = tensorOf(member)
      if (tensor) tensors.push([name, tensor])
      else if (nested && isContainer(member) && !key.endsWith('_extra_state')) visit(member, `${name}.`, depth + 1)
      else if (nested || name.includes('.') || calleeOf(member).endsWith('._reconstruct')) skipped.push(name)
      if (tensors.length > walk.limits.tensors) throw overLimit(`${walk.limits.tensors} tensors for a file of its size`)
    }
  }
  visit(value, '', 0)
  if (skipped.length > 0) notes.push(`Left out what is no PyTorch tensor: ${listNames(skipped)}.`)
  return tensors
}

/** The tensors under `key`, or else those most likely to be the model's. Other choices go into `notes`. */
export function findWeights(
  root: PyValue,
  fileBytes: number,
  key: string | undefined,
  notes: string[],
): [string, TorchTensor][] {
  const walk = new Walk(limitsFor(fileBytes))
  const top = { keys: [], value: root }
  const chosen = key === undefined ? chooseUnasked(walk, top, notes) : chooseByKey(walk, top, key)
  if (key === undefined && !isModule(root)) {
    const overlaps = ({ keys }: Place): boolean => keys.every((part, at) => part === (chosen.keys[at] ?? part))
    const others = walk.candidates(top).filter((place) => chosen === top || !overlaps(place))
    const names = others.map(nameOfPlace)
    if (names.length > 0) {
      const [verb, which] = names.length === 1 ? ['is', 'it'] : ['are', 'one']
      const word = /^[\w.-]+$/.test(names[0]) ? names[0] : 'KEY'
      notes.push(`${listNames(names)} ${verb} there too; choose ${which} with --key ${word}.`)
    }
  }
  return collect(walk, chosen, notes)
}
