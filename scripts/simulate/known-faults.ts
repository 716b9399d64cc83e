// Faults to put back into a copy of the built node, to see that the simulator catches them.

/** In a file under dist/src, one match of the pattern is replaced. */
export type Edit = [file: string, pattern: RegExp, replacement: string]

const NO_INVARIANTS: Edit = ['errors.js', /(export function invariant\(.*\) \{)/, '$1 return;']

export const KNOWN_FAULTS: Record<string, { what: string; edits: Edit[] }> = {
  'head-not-live': {
    what: 'A read can fail between storing a head and applying it, and the head is then taken for the live version',
    edits: [
      ['node/replica/replica.js', /this\.emit\('stored', head\);/, "await store.files.volume.read('format'); $&"],
      ['node/replica/replica.js', /return live && head && idOf\(live\.version\) === idOf\(head\) &&/, 'return live &&'],
      NO_INVARIANTS,
    ],
  },
  'plan-ignores-memory': {
    what: 'A follower goes for a whole copy that it has no memory for, and for nothing else',
    edits: [
      ['node/follow/catch-up.js', /isShortOfMemory: .*/, ''],
      ['node/follow/catch-up.js', /'over_budget', 'disk_full'/, "'disk_full'"],
      ['node/follow/applier.js', /await stagedIfRoom\(holder, staging\)/, 'await staging'],
    ],
  },
  'no-room-for-snapshot': {
    what: 'Deltas take the room that the next snapshot needs',
    edits: [['node/upkeep/store-room.js', /let keepsHeadroom = true/, 'let keepsHeadroom = false']],
  },
  'snapshot-of-live': {
    what: 'A snapshot waits behind publishes, and is of whatever is live by then, not the marked version',
    edits: [
      ['node/upkeep/snapshots.js', /tasks\.job\(\(\) => /, '$&replica.inTurn(async () => {}).then(() => '],
      ['node/upkeep/snapshots.js', /this\.#marked = holder\.open.*/, ''],
      ['node/upkeep/snapshots.js', /this\.makeDue\(\), tasks\.signal\)/, '$&)'],
      ['node/upkeep/snapshots.js', /await this\.#make\(due, opened\)/, '(opened?.release(), await this.makeOfHead())'],
    ],
  },
  'counters-from-date': {
    what: "A node's counters come from its date alone",
    edits: [['node/mesh/presence.js', /this\.#overtake\(notice\);/, ';']],
  },
  'newest-roster-wins': {
    what: 'The roster that was signed last replaces all others',
    edits: [
      ['history/records/roster.js', /function covers\(a, b\) \{/, '$& return a.counter >= b.counter;'],
      [
        'history/records/roster.js',
        /counter: Math\.max\(0, \.\.\.before.*/,
        'counter: (globalThis.signed = (globalThis.signed ?? 0) + 1),',
      ],
    ],
  },
  'rules-end-with-role': {
    what: "A writer's channels, deletions and policies are dropped when it loses the role",
    edits: [['node/members/owner.js', /union\(settled\.records, theirs\(\)\)/, 'settled.records']],
  },
  'ack-before-sync': {
    what: 'A version is acked before the name of its head file is synced',
    edits: [['history/folder/files.js', /await this\.place\(path, bytes\);/, "$& if (path.endsWith('/head')) return;"]],
  },
  'pieces-not-synced': {
    what: 'A head is stored before the names of its pieces are synced',
    edits: [['history/store/piece-store.js', /await this\.#files\.volume\.syncFolder\('pieces'\);/, '']],
  },
  'lease-patched': {
    what: 'A delta is applied to arrays that a lease has',
    edits: [['weights/memory.js', /isShared\(array\) \{/, '$& return false;']],
  },
  'lock-skipped': {
    what: 'A version does not wait for readers',
    edits: [['node/replica/readers.js', /async exclude\(.*\) \{/, '$& return () => {};']],
  },
  'push-applied-twice': {
    what: 'A push that is repeated after the head has moved makes a second version',
    edits: [['node/publish/publisher.js', /await this\.#pushes\.versionOf\(push\)/, 'undefined']],
  },
}

/** Throws if the code has changed so that the edit no longer fits. */
export function edited(text: string, [file, pattern, replacement]: Edit): string {
  if (text.match(new RegExp(pattern, 'g'))?.length === 1) return text.replace(pattern, replacement)
  throw new Error(`${pattern} does not match once in ${file}. Bring known-faults.ts up to date.`)
}
