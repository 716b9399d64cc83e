// Finds the model's weights among what was saved, by the rules for a PyTorch file.
import { findWeights } from '../pytorch/find-weights.js'
import { PyObject } from '../pytorch/python-values.js'
import { KnownTensor } from '../pytorch/torch-tensor.js'
import { listNames, refusal } from '../refusals.js'
import type { SavedState, SavedValue } from './saved.js'

/** The key of an optimizer in a flat name, and the parameter that this is the state of. */
const OPTIMIZER = /^((?:[^.]+\.)?optim(?:izers?)?(?:_\w+)?)\.(?:state\.(.+)\.[^.]+$|state\.|param_groups\.)/

type KeysOf = (value: SavedValue) => readonly string[]

/**
 * Where only joined names are recorded, `model.` may be a key or a part of the model's own names. It is a key if the
 * user says so, or if the optimizer knows a parameter by the name that follows it.
 */
function keysFromNames(values: readonly SavedValue[], key: string | undefined): KeysOf {
  const flat = values.filter(({ keys }) => !keys).map(({ name }) => name)
  const parameter = flat.map((name) => OPTIMIZER.exec(name)?.[2]).find((name) => name !== undefined)
  const owners =
    parameter === undefined || flat.includes(parameter) ? [] : flat.filter((name) => name.endsWith(`.${parameter}`))
  const outer = [key, ...owners.slice(0, 8).map((name) => name.slice(0, -`.${parameter}`.length))]
  return ({ name, keys }) => {
    const prefix = keys
      ? undefined
      : (OPTIMIZER.exec(name)?.[1] ?? outer.find((each) => each && name.startsWith(`${each}.`)))
    return keys ?? (prefix ? [...prefix.split('.'), name.slice(prefix.length + 1)] : [name])
  }
}

/** The nested dicts that were saved. Each tensor has its place in `values` for a storage key. */
function nest(values: readonly SavedValue[], keysOf: KeysOf): PyObject {
  const dict = (): PyObject => Object.assign(new PyObject('dict'), { pairs: [] })
  const root = dict()
  const inner = new Map<PyObject, Map<string, PyObject>>()
  for (const [at, value] of values.entries()) {
    const keys = keysOf(value)
    let parent = root
    for (const key of keys.slice(0, -1)) {
      const known = inner.get(parent) ?? new Map<string, PyObject>()
      inner.set(parent, known)
      if (!known.has(key)) parent.pairs?.push(key, known.set(key, dict()).get(key) as PyObject)
      parent = known.get(key) as PyObject
    }
    const { type } = value
    const tensor =
      type && new KnownTensor('fault' in type ? type : { ...type, storageKey: String(at), offset: 0, strides: [] })
    parent.pairs?.push(keys[keys.length - 1], tensor ?? true)
  }
  return root
}

export interface Choice {
  /** By the name that each has in the model. */
  weights: [name: string, value: SavedValue | { fault: string }][]
  /** The keys of the dict that they are in. */
  under: readonly string[]
}

export function chooseWeights(
  { values, describedBytes }: SavedState,
  key: string | undefined,
  notes: string[],
): Choice {
  const keysOf = keysFromNames(values, key)
  const weights = findWeights(nest(values, keysOf), describedBytes, key, notes).map(
    ([name, view]): Choice['weights'][number] => [name, 'fault' in view ? view : values[Number(view.storageKey)]],
  )
  const taken = new Set(weights.map(([, value]) => value))
  const first = values.find((value) => taken.has(value))
  const under = first ? keysOf(first).slice(0, -1) : []
  const others = new Set<string>()
  for (const keys of values.filter((value) => !taken.has(value)).map(keysOf)) {
    const apart = keys.findIndex((part, at) => part !== under[at])
    // The search has named what it passed over among the weights themselves.
    const isNamed = apart === under.length && (under.length > 0 || (keys.length === 1 && keys[0].includes('.')))
    if (!isNamed) others.add(keys.slice(0, apart + 1).join('.'))
  }
  if (weights.length === 0 && others.size > 0) {
    throw refusal(`it holds no weights, only ${listNames([...others])}; give the folder that the model was saved to.`)
  }
  if (others.size > 0) notes.push(`Left out what was saved beside the weights: ${listNames([...others])}.`)
  return { weights, under }
}
