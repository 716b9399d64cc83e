import type { z } from 'zod'
import { listNames } from '../../checkpoints/refusals.js'
import { quote, WeightSyncError } from '../../errors.js'
import type { Cutoff, CutoffOptions, Version } from '../../node/api.js'
import type { HostedModel, HostedNode, OpenVersion } from '../../node/daemon-api.js'
import { describeTicket } from '../../node/members/tickets.js'
import { withBase } from '../../weights/patch/with-base.js'
import type { Observer } from '../observer.js'
import { formatDuration } from '../setup/units.js'
import type { Call, Route } from './call.js'
import { sendChanges, sendFile, sendWeights } from './downloads.js'
import { Clients, FAILURE } from './events.js'
import { BODIES, QUERIES } from './parameters.js'
import { sendPatches } from './patch-download.js'
import { withUpload } from './uploads.js'
import type { Decoded } from './weights-body.js'

async function withCutoffs(decide: (options: CutoffOptions) => Promise<void>): Promise<{ cutoffs?: Cutoff[] }> {
  const cutoffs: Cutoff[] = []
  await decide({ onCutoff: (cutoff) => cutoffs.push(cutoff) })
  return cutoffs.length > 0 ? { cutoffs } : {}
}

export function createRoutes(node: HostedNode, dir: string, observer: Observer): Record<string, Route> {
  const clients = new Clients()

  /** A model that has a version. */
  function held(name: string): HostedModel {
    const model = node.model(name)
    if (model.head || model.version || model.named.pins.size > 0) return model
    const others = Object.entries(node.status().models).flatMap(([other, { seq }]) => (seq > 0 ? [other] : []))
    const hint = others.length > 0 ? `It has ${listNames(others)}.` : 'Publish one, or wait for it to arrive.'
    throw new WeightSyncError('not_found', `This node has no version of ${quote(name)}. ${hint}`)
  }

  /** Adds pins and channels to the ways of naming a version. Digits always mean a `seq` or an id. */
  function select<T extends number | string | undefined>(name: string, given: T): T | number | string {
    if (given === '0') return 0
    if (typeof given !== 'string' || /^\d+$/.test(given)) return given
    const { pins, channels } = node.model(name).named
    return (pins.get(given) ?? channels.get(given))?.id ?? given
  }

  async function withOpen<T>(
    call: Call,
    name: string,
    at: number | string | undefined,
    use: (opened: OpenVersion) => T | Promise<T>,
  ): Promise<T> {
    const opened = await held(name).open(at, { signal: call.signal })
    try {
      return await use(opened)
    } finally {
      opened.release()
    }
  }

  function download<Query extends { at?: number | string }>(
    schema: z.ZodType<Query>,
    send: (call: Call, opened: OpenVersion, query: Query) => Promise<void>,
  ): Route {
    return (call, name) => {
      const query = call.query(schema)
      return withOpen(call, name, select(name, query.at), (opened) => send(call, opened, query))
    }
  }

  function upload<T>(
    call: Call,
    model: HostedModel,
    since: string | undefined,
    use: (upload: Decoded) => Promise<T>,
  ): Promise<T> {
    return withUpload(call, { since, head: model.head?.layout, spillDir: dir, room: node.uploadRoom(call.signal) }, use)
  }

  async function waitFor(call: Call, name: string): Promise<Version> {
    const { version, timeout } = call.query(QUERIES.wait)
    const expire = (): void => {
      const message = `${quote(name)} did not reach version ${quote(String(version))} in ${formatDuration(timeout ?? 0)}.`
      call.abort(new WeightSyncError('timeout', `${message} See "weightsync status".`))
    }
    const timer = timeout === undefined ? undefined : setTimeout(expire, timeout)
    try {
      const wanted = /^\d{1,11}$/.test(String(version)) ? Number(version) : select(name, version)
      return await node.model(name).waitFor(wanted, { signal: call.signal })
    } finally {
      clearTimeout(timer)
    }
  }

  const withQuery: Record<string, Route> = {
    'POST /v1/push': (call) => {
      const { address } = call.query(QUERIES.push)
      if (call.length === undefined) throw new WeightSyncError('bad_argument', 'A push needs a Content-Length header.')
      return node.pushFrom(address, call.length, call.body, { signal: call.signal, onProgress: call.progress() })
    },
    'GET /v1/models/*/wait': waitFor,
    'GET /v1/models/*/log': async (call, name) => ({ versions: await held(name).log(call.query(QUERIES.log)) }),
    'GET /v1/models/*/lag': (call, name) => ({ lag: node.model(name).lagOf(call.query(QUERIES.lag)) }),
    'GET /v1/models/*/staleness': async (call, name) => {
      const { version, seq } = call.query(QUERIES.staleness)
      return { staleness: await held(name).staleness(seq ? { seq, id: String(version) } : select(name, version)) }
    },
    'GET /v1/models/*/layout': async (call, name) => {
      const { at } = call.query(QUERIES.layout)
      const { head } = held(name)
      if (at === undefined && head?.layout) return { version: head.version, tensors: head.layout.tensors }
      return withOpen(call, name, select(name, at), ({ version, source }) => ({
        version,
        tensors: source.layout.tensors,
      }))
    },
    'GET /v1/models/*/patches': download(QUERIES.patches, sendPatches),
    'GET /v1/models/*/weights': download(QUERIES.weights, sendWeights),
    'GET /v1/models/*/changes': download(QUERIES.changes, sendChanges),
    'GET /v1/models/*/file': download(QUERIES.file, sendFile),
    'POST /v1/models/*/versions': (call, name) => {
      const query = call.query(QUERIES.publish)
      const model = node.model(name)
      const versions = { expect: select(name, query.expect), resumes: select(name, query.resumes) }
      const options = { ...query, ...versions, signal: call.signal, onProgress: call.progress() }
      return upload(call, model, query.since, ({ source, metadata, files, step, buffers }) =>
        model.publishFrom(source, { ...options, metadata, files, buffers, step: query.step ?? step }),
      )
    },
    'POST /v1/models/*/contributions': (call, name) => {
      const { since, ...query } = call.query(QUERIES.contribute)
      const model = held(name)
      const options = { ...query, base: select(name, query.base), signal: call.signal, onProgress: call.progress() }
      return upload(call, model, since, ({ source, buffers }) =>
        since === undefined
          ? model.contributeFrom(source, { ...options, buffers })
          : withOpen(call, name, since, (opened) =>
              model.contributeFrom(withBase(source, opened.source), { ...options, buffers }),
            ),
      )
    },
  }

  const withoutQuery: Record<string, Route> = {
    'GET /v1/overview': () => observer.look(),
    'GET /v1/status': () => node.survey(),
    'POST /v1/tickets': async (call) => {
      const ticket = await node.invite(await call.json(BODIES.tickets))
      return { ticket, ...describeTicket(ticket) }
    },
    'POST /v1/allow': async (call) => {
      const { peer, role } = await call.json(BODIES.allow)
      return withCutoffs((options) => node.allow(peer, { role, ...options }))
    },
    'POST /v1/revoke': async (call) => {
      const { target } = await call.json(BODIES.revoke)
      return withCutoffs((options) => node.revoke(target, options))
    },
    'POST /v1/forget': async (call) => {
      const body = await call.json(BODIES.forget)
      return { forgotten: await node.forget('peer' in body ? body.peer : body) }
    },
    'POST /v1/gc': async (call) => node.gc(await call.json(BODIES.gc)),
    'PUT /v1/clients/*': async (call, client) => clients.holds(client, await call.json(BODIES.holds)),
    'PUT /v1/clients/*/failure': async (call, client) => clients.fails(client, await call.json(FAILURE)),
    'GET /v1/models/*': (call, name) =>
      held(name).version ?? held(name).readSource(({ version }) => version, { signal: call.signal }),
    'GET /v1/models/*/channels': (_, name) => ({ channels: node.model(name).channels() }),
    'PUT /v1/models/*/channels/*': async (call, name, channel) => {
      const { at, ...waiting } = await call.json(BODIES.promotion)
      const options = { ...waiting, signal: call.signal, onProgress: call.progress() }
      return held(name).promote(channel, { ...options, at: at === 'head' ? undefined : select(name, at) })
    },
    'DELETE /v1/models/*/channels/*': ({ signal }, name, channel) => held(name).clearChannel(channel, { signal }),
    'PUT /v1/models/*/hold': ({ signal }, name) => held(name).hold({ signal }),
    'DELETE /v1/models/*/hold': async ({ signal }, name) => ({ wasHeld: await held(name).resume({ signal }) }),
    'DELETE /v1/models/*': ({ signal }, name) => held(name).delete({ signal }),
    'GET /v1/models/*/events': (call, name) => clients.stream(call, node.model(name)),
    'POST /v1/models/*/rollback': async (call, name) => {
      const { version, expect, ...waiting } = await call.json(BODIES.rollback)
      const options = { ...waiting, expect: select(name, expect), signal: call.signal, onProgress: call.progress() }
      return held(name).rollback(select(name, version), options)
    },
    'GET /v1/models/*/round': (call, name) => node.model(name).round({ signal: call.signal }),
    'PATCH /v1/models/*/policy': async (call, name) => node.model(name).setPolicy(await call.json(BODIES.policy)),
    'PUT /v1/models/*/pins/*': async (call, name, pin) =>
      held(name).pin(select(name, (await call.json(BODIES.pin)).version), pin),
    'DELETE /v1/models/*/pins/*': (_, name, pin) => held(name).unpin(pin),
  }

  // `POST /gc?dryRun=true` must not reclaim for real.
  const refusingQuery = Object.entries(withoutQuery).map(([pattern, route]): [string, Route] => [
    pattern,
    (call, ...names) => call.query(QUERIES.none) && route(call, ...names),
  ])
  return { ...withQuery, ...Object.fromEntries(refusingQuery) }
}
