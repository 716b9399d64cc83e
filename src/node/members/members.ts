import type { Authority } from '../../history/records/authority.js'
import type { Signer } from '../../history/records/record.js'
import type { Store } from '../../history/store/store.js'
import type { MemoryPool } from '../../weights/memory/ledger.js'
import type { Runtime } from '../runtime/runtime.js'
import { Channels } from './channels.js'
import { Deletions } from './deletions.js'
import type { Identity } from './identity.js'
import { NoticeFiles } from './notice-files.js'
import { type LinkSigns, Noticeboard } from './noticeboard.js'

/** This node. */
export interface Self extends Runtime {
  peer: string
  signer: Signer
  authority: Authority
  identity: Identity
  store: Store
}

/** What it knows of the other members, and of their decisions. */
export interface Members extends Self {
  noticeboard: Noticeboard
  channels: Channels
  deletions: Deletions
  rules: NoticeFiles
}

/** Other members' notices count against `pool`. */
export function assembleMembers(self: Self, links: LinkSigns, pool: MemoryPool): Members {
  const noticeboard = new Noticeboard({ ...self, links, pool })
  const deletions = new Deletions(noticeboard)
  const channels = new Channels(noticeboard, deletions)
  return { ...self, noticeboard, channels, deletions, rules: new NoticeFiles({ ...self, noticeboard }) }
}
