import { listNames } from '../checkpoints/refusals.js'
import { nameVersion } from '../daemon/node-log.js'
import { formatBytes, quote } from '../errors.js'
import type { Published } from '../node/api.js'
import type { Context } from './context.js'
import { count, percent } from './format.js'

export interface HeadOptions {
  wait?: boolean
  waitFor?: string[]
  timeout?: number
  expect?: string
}

function baseLine({ base, seq, modelBytes, changedElements }: Published, isRepeated = false): string | false {
  if (base)
    return `Those who hold ${nameVersion(base)} of ${quote(base.model)} fetch ${formatBytes(base.bytes)}, ${percent(base.bytes, modelBytes)} of a copy.`
  if (changedElements !== undefined) return !isRepeated && 'The base was not needed, since this is a delta.'
  return `The base saves nothing: the weights differ too much from it${seq > 1 ? ', or this node cannot open it' : ''}.`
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
  const applied = acks.filter((ack) => ack.applied).length
  const lines = [
    `Published ${quote(model)} ${nameVersion(published)}${what}.`,
    cost,
    options.base !== undefined && baseLine(published, options.watch),
    missing.length > 0 && `Kept ${count(missing.length, 'missing tensor')}: ${listNames(missing)}.`,
    unexpected.length > 0 && `Left out ${count(unexpected.length, 'unexpected tensor')}: ${listNames(unexpected)}.`,
    (options.wait || options.waitFor) &&
      (applied > 0 ? `${count(applied, 'follower')} applied it.` : 'There was no follower online to wait for.'),
  ]
  out.result(
    { ...published, ...extra },
    lines.filter((line) => typeof line === 'string'),
  )
}
