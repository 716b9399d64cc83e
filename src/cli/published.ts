import { listNames } from '../checkpoints/refusals.js'
import { formatBytes, quote } from '../errors.js'
import type { AckOptions, FollowerAck, Published } from '../node/api.js'
import { nameVersion } from '../node/sinks/sink.js'
import type { Context } from './context.js'
import { count, percent } from './format.js'

export interface HeadOptions {
  wait?: boolean
  waitFor?: string[]
  maxLag?: number
  timeout?: number
  expect?: string
}

function baseLine({ base, seq, modelBytes, changedElements }: Published, isRepeated = false): string | false {
  if (base)
    return `Those who hold ${nameVersion(base)} of ${quote(base.model)} fetch ${formatBytes(base.bytes)}, ${percent(base.bytes, modelBytes)} of a copy.`
  if (changedElements !== undefined) return !isRepeated && 'The base was not needed, since this is a delta.'
  return `The base saves nothing: the weights differ too much from it${seq > 1 ? ', or this node cannot open it' : ''}.`
}

export function waitedLine(acks: FollowerAck[], { wait, waitFor, maxLag }: HeadOptions): string | false {
  if (!wait && !waitFor && maxLag === undefined) return false
  const have = maxLag ? `came within ${count(maxLag, 'version')} of it` : 'applied it'
  return acks.length > 0 ? `${count(acks.length, 'follower')} ${have}.` : 'There was no follower to wait for.'
}

/** For a JSON body. */
export function waitingOf({ wait, waitFor, timeout }: HeadOptions): AckOptions {
  const number = waitFor?.length === 1 && /^\d+$/.test(waitFor[0]) ? Number(waitFor[0]) : undefined
  return { wait, waitFor: number ?? waitFor, timeout }
}

/** `extra` joins the JSON. */
export function reportPublished(
  { out }: Context,
  published: Published,
  options: HeadOptions & { base?: string; watch?: boolean },
  extra = {},
): void {
  const { model, step, restores, bytes, modelBytes, changedElements, acks, missing, unexpected } = published
  const what = restores ? `, with the weights of version ${restores.seq}` : step === undefined ? '' : `, step ${step}`
  const cost =
    changedElements === undefined
      ? `Followers fetch a whole copy, ${formatBytes(bytes)}.`
      : `${count(changedElements, 'element')} changed. Followers fetch ${formatBytes(bytes)}, ${percent(bytes, modelBytes)} of a copy.`
  const lines = [
    `Published ${quote(model)} ${nameVersion(published)}${what}.`,
    cost,
    options.base !== undefined && baseLine(published, options.watch),
    missing.length > 0 && `Kept ${count(missing.length, 'missing tensor')}: ${listNames(missing)}.`,
    unexpected.length > 0 && `Left out ${count(unexpected.length, 'unexpected tensor')}: ${listNames(unexpected)}.`,
    waitedLine(acks, options),
  ]
  const [lost] = published.superseded
  if (lost)
    out.note(`warning: This node's earlier ${nameVersion(lost)} lost a fork, and this one does not build on it.`)
  out.result(
    { ...published, ...extra },
    lines.filter((line) => typeof line === 'string'),
  )
}
