import { checkName } from '../../history/records/names.js'
import type { ModelEvents } from '../api.js'
import { MeshModel, type MeshModelNeeds } from './mesh-model.js'

/** Gives one object for each name. One that nobody keeps or listens to costs nothing. */
export class ModelHandles {
  readonly #needs: Omit<MeshModelNeeds, 'onListeners'>
  readonly #handles = new Map<string, WeakRef<MeshModel>>()
  readonly #listenedTo = new Set<MeshModel>()
  readonly #collected = new FinalizationRegistry<string>((name) => {
    if (!this.#handles.get(name)?.deref()) this.#handles.delete(name)
  })

  constructor(needs: Omit<MeshModelNeeds, 'onListeners'>) {
    this.#needs = needs
  }

  get(name: string): MeshModel {
    const known = this.#handles.get(name)?.deref()
    if (known) return known
    checkName(name, 'model')
    const onListeners = (any: boolean): unknown => (any ? this.#listenedTo.add(model) : this.#listenedTo.delete(model))
    const model: MeshModel = new MeshModel(name, { ...this.#needs, onListeners })
    this.#handles.set(name, new WeakRef(model))
    this.#collected.register(model, name)
    return model
  }

  emit<K extends keyof ModelEvents>(name: string, type: K, detail: ModelEvents[K]['detail']): void {
    this.#handles.get(name)?.deref()?.safeDispatchEvent(type, { detail })
  }
}
