import type { Version, View } from '../../src/node/api.js'
import type { Journal } from './journal.js'
import { judgeMerge, type Momentum, type Part } from './merges.js'

export type Weights = ReadonlyMap<string, { dtype: 'F32'; shape: number[]; data: Float32Array }>

export const SECOND_FILE = 'head.safetensors::w'

const bytesOf = ({ buffer, byteOffset, byteLength }: ArrayBufferView): Buffer =>
  Buffer.from(buffer, byteOffset, byteLength)

/** `structuredClone` would not copy shared memory, which the node goes on to patch. */
const copyOf = (weights: Weights): Weights =>
  new Map([...weights].map(([name, { dtype, shape, data }]) => [name, { dtype, shape, data: data.slice() }]))

function differenceOf(expected: Weights, found: Weights): string | undefined {
  if (expected.size !== found.size) return `it has ${found.size} tensors`
  for (const [name, { data }] of found) {
    const right = expected.get(name)?.data
    if (right?.length !== data.length) return `${name} has ${data.length} values`
    if (bytesOf(data).equals(bytesOf(right))) continue
    const wrong = [...data.keys()].filter((at) => !Object.is(data[at], right[at]))
    return `${name} differs in ${wrong.length} places, and has ${data[wrong[0]]} for ${right[wrong[0]]} at ${wrong[0]}`
  }
  return undefined
}

export const shortName = ({ model, seq, id }: Pick<Version, 'model' | 'seq' | 'id'>): string =>
  `${model}@${seq}-${id.slice(0, 6)}`

/** What was handed to the nodes, kept apart from anything that they say. */
export class Truth {
  /** Peers that were ever given the writer role. */
  readonly writers = new Set<string>()
  /** Tags of weights that a peer signed although all knew that it was revoked. */
  readonly forbidden = new Set<string>()
  /** Tags of uploads whose sums were wrong. */
  readonly refused = new Set<string>()
  /** The authors of the versions that anybody has tried to promote, by id, and the models that anybody has tried to delete. */
  readonly promoted = new Map<string, string>()
  readonly mayBeDeleted = new Set<string>()
  /** The versions that have been live, published or in a log, by id. */
  readonly seen = new Map<string, Version>()
  /** By tag, the `seq` that its publish said it resumes. */
  readonly resumed = new Map<string, number>()
  /** Whether the archive has ever lost an object, or had one damaged. */
  isArchiveHarmed = false
  readonly #journal: Journal
  readonly #byTag = new Map<string, Weights>()
  readonly #byVersion = new Map<string, Weights>()
  /** By learner and sample count, which no two share. */
  readonly #contributions = new Map<string, Part>()
  readonly #momenta = new Map<string, Momentum | undefined>()
  /** Merges, and rollbacks to them. Their tag is only an ancestor's. */
  readonly #untagged = new Set<string>()

  constructor(journal: Journal) {
    this.#journal = journal
  }

  /** Gives the tag that its version must carry in its metadata. */
  willPublish(weights: Weights): string {
    const tag = `t${this.#byTag.size}`
    this.#byTag.set(tag, weights)
    return tag
  }

  /** Gives the sample count to send it with. */
  willContribute(learner: string, part: Part): number {
    const samples = this.#contributions.size + 1
    this.#contributions.set(`${learner}/${samples}`, part)
    return samples
  }

  get hasContributions(): boolean {
    return this.#contributions.size > 0
  }

  /** Newest first. */
  noteLog(versions: readonly Version[]): void {
    for (const version of versions.toReversed()) {
      const { id, merge, restores, resumes, metadata } = version
      this.seen.set(id, version)
      if (merge || this.#untagged.has(restores?.id ?? '')) this.#untagged.add(id)
      const given = merge || restores ? undefined : this.resumed.get(metadata.tag)
      this.#journal.check(
        resumes?.seq === given,
        'exact',
        `${shortName(version)} resumes ${resumes?.seq}, not ${given}`,
      )
    }
  }

  /** Whether `version` is known not to descend from `ancestor`. */
  isApart(version: string, ancestor: Pick<Version, 'seq' | 'id'>): boolean {
    let id: string | null = version
    for (let at = this.seen.get(id); at && at.seq > ancestor.seq; at = this.seen.get(id ?? '')) id = at.parent
    return this.seen.has(id ?? '') && id !== ancestor.id
  }

  check(
    holder: { name: string; revoked: unknown },
    { version, tensors }: View,
    promise: 'exact' | 'whole versions' = 'exact',
  ): void {
    const about = `${holder.name} holds ${shortName(version)}`
    this.noteLog([version])
    this.#journal.check(this.writers.has(version.author), 'authentic', `${about}, which no writer signed`)
    this.#journal.check(
      holder.revoked || !this.forbidden.has(version.metadata.tag),
      'authentic',
      `${about}, which a revoked member signed`,
    )
    this.#journal.check(!this.refused.has(version.metadata.tag), 'exact', `${about}, whose sums were wrong`)
    const expected = this.#byVersion.get(version.id) ?? this.#derive(version, tensors as Weights)
    const difference = expected ? differenceOf(expected, tensors as Weights) : 'none are known'
    this.#journal.check(!difference, promise, `${about}, with other weights than were published: ${difference}`)
    if (expected) this.#byVersion.set(version.id, expected)
  }

  #derive(version: Version, found: Weights): Weights | undefined {
    const { id, model, metadata, merge, restores, parent, changedElements: changed } = version
    if (metadata.tag && !this.#untagged.has(id)) {
      const given = this.#byTag.get(metadata.tag)
      // A push keeps the file of which it gives nothing.
      const kept =
        metadata.keeps && (this.#byVersion.get(restores?.id ?? parent ?? '') ?? copyOf(found)).get(SECOND_FILE)
      // The first version after a deletion is a whole copy, and has nothing to keep.
      const isAnew = this.mayBeDeleted.has(model) && changed === undefined && !found.has(SECOND_FILE)
      return given && kept && !isAnew ? new Map([...given, [SECOND_FILE, kept]]) : given
    }
    // A rollback to a merge that was never live anywhere can only be held to agreement.
    if (restores) return this.#byVersion.get(restores.id) ?? copyOf(found)
    const parts = merge?.contributors.map(({ learner, samples }) => this.#contributions.get(`${learner}/${samples}`))
    const before = this.#byVersion.get(parent ?? '')
    if (!merge || !parts?.every((part) => part !== undefined)) return undefined
    const { restores: back, changedElements } = this.seen.get(parent ?? '') ?? {}
    const isUndone = ({ from }: Part): boolean => !!back && from.id !== parent && from.seq > back.seq
    this.#journal.check(!changedElements || !parts.some(isUndone), 'exact', 'work that was rolled back has been merged')
    if (!before) return copyOf(found)
    const { isRight, left } = judgeMerge(merge, parts, {
      before,
      merged: found,
      carried: this.#momenta.get(parent ?? ''),
    })
    this.#momenta.set(id, left)
    return isRight ? copyOf(found) : undefined
  }
}
