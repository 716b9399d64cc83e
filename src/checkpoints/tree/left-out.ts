import { formatBytes, quote } from '../../errors.js'
import { MAX_COMPANION_BYTES, MAX_COMPANIONS } from '../companions.js'

const REASONS = {
  checkpoint: 'a checkpoint of its own',
  copy: 'a second copy of the weights',
  data: 'data or media',
  deep: 'too many folders, or too deep',
  excluded: 'excluded',
  hidden: 'hidden',
  link: 'no regular file, or a link that is broken or leads outside the folder',
  log: 'a log or a temporary file',
  name: 'not every system could write such a name',
  node: "a node's data folder, which holds its key",
  ranks: "ranks' shards of a distributed checkpoint, beside other weights",
  secret: 'its name is that of a secret; only --include with its exact path sends it',
  size: `past the ${MAX_COMPANIONS} companion files, of ${formatBytes(MAX_COMPANION_BYTES)} together, that a version carries`,
  state: 'training state',
}
const NAMED = 20

export type Why = keyof typeof REASONS

/** The files of a folder that do not travel. */
export class LeftOut {
  readonly #paths = new Map<Why, string[]>()

  readonly add = (why: Why, path: string): void => {
    if (!this.#paths.get(why)?.push(path)) this.#paths.set(why, [path])
  }

  /** Takes back what has turned out to be read. */
  remove(paths: ReadonlySet<string>): void {
    for (const [why, all] of this.#paths) {
      const rest = all.filter((path) => !paths.has(path))
      if (rest.length > 0) this.#paths.set(why, rest)
      else this.#paths.delete(why)
    }
  }

  get all(): { path: string; reason: string }[] {
    return [...this.#paths].flatMap(([why, paths]) => paths.map((path) => ({ path, reason: REASONS[why] })))
  }

  get notes(): string[] {
    return [...this.#paths].map(([why, paths]) => {
      const more = paths.length > NAMED ? ` and ${paths.length - NAMED} more, which --dry-run lists` : ''
      return `Left out ${paths.slice(0, NAMED).map(quote).join(', ')}${more}: ${REASONS[why]}.`
    })
  }
}
