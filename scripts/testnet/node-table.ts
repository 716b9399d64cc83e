import { percent, table } from '../../src/cli/format.js'
import { formatDuration } from '../../src/daemon/setup/units.js'
import { formatBytes } from '../../src/errors.js'
import type { Applied, Daemon } from './daemon.js'

const HEADING = ['node', 'state', 'version', 'checksum', 'fetched', 'of full copies', 'lag']

/** What each daemon's own log says that it holds. The first daemon is the trainer. */
export class NodeTable {
  /** The size of the weights, once it is known. */
  modelBytes = 0
  readonly #rows: { daemon: Daemon; last?: Applied; fetched: number }[]

  constructor(daemons: Daemon[], onChange: () => void) {
    this.#rows = daemons.map((daemon) => ({ daemon, fetched: 0 }))
    for (const row of this.#rows) {
      row.daemon.on('state', onChange).on('version', (applied) => {
        row.last = applied
        row.fetched += applied.fetchedBytes
        onChange()
      })
    }
  }

  /** "Of full copies" sets what a node has fetched against one whole model for each version up to its own. */
  lines(): string[] {
    const head = this.#rows[0].last
    const rows = this.#rows.map(({ daemon: { name, state }, last, fetched }, at) => {
      if (!last || !head) return [name, state, '', '', '', '', '']
      if (at === 0) return [name, state, last.seq, last.checksum, 'trainer', '', '']
      const delay = formatDuration(Math.max(0, Date.parse(last.time) - Date.parse(head.time)))
      const lag = last.seq < head.seq ? `${head.seq - last.seq} behind` : delay
      const share = this.modelBytes > 0 ? percent(fetched, last.seq * this.modelBytes) : ''
      return [name, state, last.seq, last.checksum, formatBytes(fetched), share, lag]
    })
    return table([HEADING, ...rows], [2, 4, 5, 6])
  }
}
