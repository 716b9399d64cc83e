// Holds a recorded history against the promises. No I/O, and no clock.

import type { VersionRef } from '../../../src/node/api.js'
import { nameVersion } from '../../../src/node/sinks/sink.js'
import { type Entry, only } from './history.js'

type Check = (entries: Entry[]) => Iterable<string>

const named = (node: number): string => `node-${node + 1}`
const shown = (version: VersionRef | null | undefined): string => (version ? nameVersion(version) : 'no version')

/** The rule for forks: the greater `seq` wins, and then the smaller id. */
function losesTo(version: VersionRef | null, other: VersionRef): boolean {
  return !version || version.seq < other.seq || (version.seq === other.seq && version.id > other.id)
}

const attemptsOf = (entries: Entry[]) => new Map(only(entries, 'attempt').map((attempt) => [attempt.step, attempt]))
const sightings = (entries: Entry[]) => [...only(entries, 'applied'), ...only(entries, 'read')]

/** Whether the node was being killed or restarted at some moment between two entries. */
function wasDown(entries: Entry[], node: number, from: Entry, to: Entry): boolean {
  const lives = (part: Entry[]) =>
    part.filter((entry) => (entry.type === 'killing' || entry.type === 'started') && entry.node === node)
  const start = entries.indexOf(from)
  return (
    lives(entries.slice(0, start)).at(-1)?.type === 'killing' ||
    lives(entries.slice(start, entries.indexOf(to))).length > 0
  )
}

function* answered(entries: Entry[]): Iterable<string> {
  const outcomes = new Map(only(entries, 'outcome').map((outcome) => [outcome.step, outcome]))
  for (const attempt of only(entries, 'attempt')) {
    const { node, step, how } = attempt
    const outcome = outcomes.get(step)
    const call = `Step ${step} (${how}) on ${named(node)}`
    if (!outcome || outcome.code === 'hung') yield `${call} was never answered.`
    else if (outcome.code === 'internal') yield `${call} ended in an unnamed error: ${outcome.message}`
    else if (outcome.code === 'no_daemon' && !wasDown(entries, node, attempt, outcome))
      yield `${call} was dropped by a running daemon.`
  }
  for (const { node, code, message } of only(entries, 'problem')) {
    if (code === 'internal') yield `${named(node)} logged an unnamed error: ${message}`
  }
}

function* whole(entries: Entry[]): Iterable<string> {
  const attempts = attemptsOf(entries)
  const refused = new Set(only(entries, 'outcome').flatMap((outcome) => (outcome.refused ? outcome.step : [])))
  for (const { node, version } of sightings(entries)) {
    const { step = -1 } = version
    if (refused.has(step) || attempts.get(step)?.how === 'damaged')
      yield `${named(node)} has ${shown(version)} from step ${step}, which was damaged or refused.`
  }
  const reading = new Map<number, Entry>()
  const damaged = new Set<number>()
  const restarted = new Set<number>()
  for (const entry of entries) {
    if (entry.type === 'started' && damaged.has(entry.node)) restarted.add(entry.node)
    if (entry.type === 'reading') reading.set(entry.node, entry)
    if (entry.type === 'damaged') damaged.add(entry.node)
    if (entry.type !== 'unread' || wasDown(entries, entry.node, reading.get(entry.node) ?? entry, entry)) continue
    // A node that starts on a damaged store may have no whole version until it has fetched one.
    if (restarted.has(entry.node) && entry.code === 'damaged') continue
    yield `A read on ${named(entry.node)} failed while it ran: ${entry.message} [${entry.code}]`
  }
}

function* exact(entries: Entry[]): Iterable<string> {
  const attempts = attemptsOf(entries)
  for (const { node, version, fingerprint } of only(entries, 'read')) {
    if (fingerprint !== attempts.get(version.step ?? -1)?.fingerprint)
      yield `A reader on ${named(node)} got ${shown(version)} with bytes other than its publisher's.`
  }
}

function* authentic(entries: Entry[]): Iterable<string> {
  const attempts = attemptsOf(entries)
  for (const { node, version } of sightings(entries)) {
    if (version.author !== attempts.get(version.step ?? -1)?.signer)
      yield `${named(node)} has ${shown(version)}, which ${version.author} was never asked to sign.`
  }
}

/** A node never goes back, but for one that restarts on a store that was damaged. */
function* durable(entries: Entry[]): Iterable<string> {
  const best = new Map<number, VersionRef>()
  /** Logs and replies arrive by separate ways, so each is compared with what was known before it could have left. */
  const logged = new Map<number, VersionRef>()
  const beforeRead = new Map<number, VersionRef | undefined>()
  const damaged = new Set<number>()
  const raise = (node: number, version: VersionRef): void => {
    if (losesTo(best.get(node) ?? null, version)) best.set(node, version)
  }
  const attempts = attemptsOf(entries)
  for (const entry of entries) {
    if (!('node' in entry)) continue
    const { node } = entry
    if (entry.type === 'damaged') damaged.add(node)
    if (entry.type === 'reading') beforeRead.set(node, best.get(node))
    if (entry.type === 'outcome' && entry.version && attempts.get(entry.step)?.how === 'publish')
      raise(node, entry.version)
    if (entry.type === 'applied' || entry.type === 'read') {
      const floor = (entry.type === 'read' ? beforeRead : logged).get(node)
      if (floor && losesTo(entry.version, floor))
        yield `${named(node)} went back from ${shown(floor)} to ${shown(entry.version)}.`
      if (entry.type === 'applied') logged.set(node, entry.version)
      raise(node, entry.version)
    }
    if (entry.type !== 'stored') continue
    if (damaged.has(node)) {
      for (const floors of [best, logged, beforeRead]) floors.delete(node)
      continue
    }
    const floor = best.get(node)
    if (floor && losesTo(entry.version, floor))
      yield `${named(node)} had applied ${shown(floor)}, but after kill -9 its folder holds ${shown(entry.version)}.`
    for (const problem of entry.problems)
      yield `After kill -9, the folder of ${named(node)} fails to verify: ${problem}`
  }
}

function* convergent(entries: Entry[]): Iterable<string> {
  const heads = only(entries, 'settled').at(-1)?.heads ?? [null]
  const [head] = heads
  if (!head || heads.some((other) => other?.id !== head.id)) {
    yield `After healing, the nodes stayed at: ${heads.map(shown).join(', ')}.`
    return
  }
  const acked = only(entries, 'outcome').flatMap(({ version }) => version ?? [])
  const better = [...acked, ...sightings(entries).map(({ version }) => version)].findLast((other) =>
    losesTo(head, other),
  )
  if (better) yield `The nodes agree on ${shown(head)}, but ${shown(better)} was applied, and should have won.`
}

function* bounded(entries: Entry[]): Iterable<string> {
  for (const { node, what, used, budget } of only(entries, 'usage')) {
    if (used > budget) yield `${named(node)} used ${used} bytes of ${what}, and its budget is ${budget}.`
  }
}

const CHECKS: Record<string, Check> = {
  'No silent drop': answered,
  'Whole versions': whole,
  Exact: exact,
  Authentic: authentic,
  Durable: durable,
  Convergent: convergent,
  Bounded: bounded,
}

/** Each broken promise, as its name and what was seen. */
export function checkHistory(entries: Entry[]): string[] {
  return Object.entries(CHECKS).flatMap(([name, check]) =>
    [...new Set(check(entries))].map((text) => `${name}: ${text}`),
  )
}
