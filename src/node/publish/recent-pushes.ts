import { LRUCache } from 'lru-cache'
import { refOf, type VersionRecord, type VersionRef } from '../../history/records/model-records.js'
import { idOf } from '../../history/records/record.js'
import type { ModelHistory } from '../../history/store/model-history.js'

const REMEMBERED_VERSIONS = 1024

export type Push = NonNullable<VersionRecord['push']>

/** Finds the version that a push has made already, so that a late repeat cannot put old weights over newer ones. */
export class RecentPushes {
  readonly #history: ModelHistory
  readonly #versions = new LRUCache<string, VersionRef>({ maxSize: REMEMBERED_VERSIONS, sizeCalculation: () => 1 })
  #readUpTo: string | undefined

  constructor(history: ModelHistory) {
    this.#history = history
  }

  async versionOf({ peer, hash }: Push): Promise<VersionRef | undefined> {
    const { branch } = this.#history
    const isRecent = ({ seq }: VersionRef): boolean => (branch.head?.seq ?? 0) - seq < REMEMBERED_VERSIONS
    const unread: [string, VersionRef][] = []
    for await (const version of branch.walk()) {
      if (idOf(version) === this.#readUpTo || !isRecent(refOf(version))) break
      if (version.push) unread.push([`${version.push.peer}/${version.push.hash}`, refOf(version)])
    }
    for (const [key, version] of unread.reverse()) this.#versions.set(key, version)
    this.#readUpTo = branch.head && idOf(branch.head)
    const made = this.#versions.peek(`${peer}/${hash}`)
    return made && isRecent(made) && (await branch.includes(made)) ? made : undefined
  }
}
