import { createInterface } from 'node:readline'
import { listNames } from '../../checkpoints/refusals.js'
import { printable, quote, WeightSyncError } from '../../errors.js'
import type { Deleted, NodeStatus, Promoted, Version } from '../../node/api.js'
import { nameVersion } from '../../node/sinks/sink.js'
import { call, modelPath } from '../client.js'
import type { Context } from '../context.js'
import { count } from '../format.js'
import { type HeadOptions, waitedLine, waitingOf } from '../published.js'

export async function promote(
  context: Context,
  model: string,
  channel: string,
  options: HeadOptions & { at?: string; clear?: boolean },
): Promise<void> {
  const { out } = context
  const path = modelPath(model, 'channels', channel)
  if (options.clear) {
    await call(context, `DELETE ${path}`, { slow: true })
    return out.result({ model, channel }, `Cleared the channel ${quote(channel)} of ${quote(model)}.`)
  }
  const json = { at: options.at, ...waitingOf(options) }
  const promoted = await call<Promoted>(context, `PUT ${path}`, { json, onProgress: out.progress })
  const { previous, acks } = promoted
  const lines = [
    `The channel ${quote(channel)} of ${quote(model)} names ${nameVersion(promoted)}.`,
    previous ? `It named ${nameVersion(previous)}.` : 'It is new.',
    waitedLine(acks, options) || [],
  ]
  out.result(promoted, lines.flat())
}

export async function hold(context: Context, model: string): Promise<void> {
  const version = await call<Version>(context, `PUT ${modelPath(model, 'hold')}`, { slow: true })
  context.out.result(
    version,
    `This node stays at ${nameVersion(version)} of ${quote(model)}, until "weightsync resume".`,
  )
}

export async function resume(context: Context, model: string): Promise<void> {
  const reply = await call<{ wasHeld: boolean }>(context, `DELETE ${modelPath(model, 'hold')}`, { slow: true })
  context.out.result({ model, ...reply }, `${quote(model)} ${reply.wasHeld ? 'moves on again' : 'was not held'}.`)
}

async function confirm(context: Context, model: string): Promise<void> {
  const { versions } = await call<{ versions: Version[] }>(context, `GET ${modelPath(model, 'log')}`, {
    query: { limit: 1 },
  })
  if (versions.length === 0) return
  const { peers } = await call<NodeStatus>(context, 'GET status')
  const others = count(peers.filter(({ models }) => Object.hasOwn(models, model)).length, 'other member')
  context.out.note(
    `This deletes ${quote(model)}, now at ${nameVersion(versions[0])}, here and on ${others}. Only pinned versions stay.`,
    "It cannot be undone. To go on, type the model's name:",
  )
  const lines = createInterface({ input: process.stdin, signal: context.signal })
  const { value = '' } = await lines[Symbol.asyncIterator]().next()
  lines.close()
  context.signal.throwIfAborted()
  if ([model, printable(model)].includes(value.trim())) return
  throw new WeightSyncError('aborted', "Nothing was deleted. Type the model's name when asked, or pass --yes.")
}

export async function remove(context: Context, model: string, { yes }: { yes?: boolean }): Promise<void> {
  if (!yes) await confirm(context, model)
  const deleted = await call<Deleted>(context, `DELETE ${modelPath(model)}`, { slow: true })
  const { pins } = deleted
  context.out.result(deleted, [
    `Deleted ${quote(model)}. Other members delete it as they hear of that.`,
    ...(pins.length > 0 ? [`Kept here, until "weightsync unpin": ${listNames(pins)}.`] : []),
  ])
}
