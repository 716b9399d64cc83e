import { listNames } from '../../checkpoints/refusals.js'
import { quote, WeightSyncError } from '../../errors.js'
import type { Cutoff, CutoffOptions, Version } from '../../node/api.js'
import type { HostedModel, HostedNode } from '../../node/daemon-api.js'
import { describeTicket } from '../../node/members/tickets.js'
import type { Layout } from '../../weights/tensors/layout.js'
import type { TensorSource } from '../../weights/tensors/source.js'
import { formatDuration } from '../units.js'
import type { Call, Route } from './call.js'
import { sendChanges } from './changes.js'
import { channelRoutes } from './channel-routes.js'
import { type Held, sendFile, sendWeights } from './downloads.js'
import { Clients, FAILURE } from './events.js'
import { BODIES, QUERIES } from './parameters.js'
import { Rings } from './rings.js'
import { StreamSource } from './stream-source.js'
import { decodeUpload, UPLOAD_QUERIES, type UploadForm } from './upload-forms.js'
import type { BodyFacts } from './weights-body.js'

/** The node reads an owner once for each name of its tie that is not tied in the head. */
function keepUntied(source: StreamSource, head: Layout | undefined): void {
  const group = (name: string): string => head?.get(name)?.tiedTo ?? name
  for (const { name, tiedTo } of source.layout.tensors)
    if (tiedTo !== undefined && head?.get(name) && group(name) !== group(tiedTo)) source.keep(name)
}

async function withCutoffs(decide: (options: CutoffOptions) => Promise<void>): Promise<{ cutoffs?: Cutoff[] }> {
  const cutoffs: Cutoff[] = []
  await decide({ onCutoff: (cutoff) => cutoffs.push(cutoff) })
  return cutoffs.length > 0 ? { cutoffs } : {}
}

export function createRoutes(node: HostedNode, dir: string): Record<string, Route> {
  const clients = new Clients()
  const rings = new Rings()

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

  async function upload<T>(
    call: Call,
    form: UploadForm,
    model: HostedModel,
    use: (source: TensorSource, facts: BodyFacts) => Promise<T>,
  ): Promise<T> {
    const room = node.uploadRoom(call.signal)
    try {
      const { source, ...facts } = await decodeUpload(call, form, { dir, room })
      try {
        if (source instanceof StreamSource) keepUntied(source, model.head?.layout)
        return await use(source, facts)
      } finally {
        await source.close()
      }
    } finally {
      await room.release()
    }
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
    'GET /v1/models/*/layout': async (call, name) => {
      const { at } = call.query(QUERIES.layout)
      const { head } = held(name)
      if (at === undefined && head?.layout) return { version: head.version, tensors: head.layout.tensors }
      const describe = ({ version, source }: Held): unknown => ({ version, tensors: source.layout.tensors })
      if (at === undefined) return held(name).readSource(describe, { signal: call.signal })
      const lease = await held(name).open(select(name, at), { signal: call.signal })
      try {
        return describe(lease)
      } finally {
        lease.release()
      }
    },
    'GET /v1/models/*/weights': (call, name) => {
      const query = call.query(QUERIES.weights)
      return sendWeights(call, held(name), { ...query, at: select(name, query.at) })
    },
    'GET /v1/models/*/file': (call, name) => {
      const query = call.query(QUERIES.file)
      return sendFile(call, held(name), query.name, select(name, query.at))
    },
    'GET /v1/models/*/changes': (call, name) => sendChanges(call, held(name), call.query(QUERIES.changes)),
    'POST /v1/models/*/versions': (call, name) =>
      rings.use(call, (ring) => {
        const { since, parts, ...query } = call.query(UPLOAD_QUERIES.publish)
        const model = node.model(name)
        const options = {
          ...query,
          expect: select(name, query.expect) ?? since,
          signal: call.signal,
          onProgress: call.progress(),
        }
        const form = { ring, parts, since: since === undefined ? undefined : model.liveSource(since) }
        return upload(call, form, model, (source, { metadata, files, step }) =>
          model.publishFrom(source, { ...options, metadata, files, step: query.step ?? step }),
        )
      }),
    'POST /v1/models/*/contributions': (call, name) =>
      rings.use(call, async (ring) => {
        const { since, parts, ...query } = call.query(UPLOAD_QUERIES.contribute)
        const model = held(name)
        const options = { ...query, base: select(name, query.base), signal: call.signal, onProgress: call.progress() }
        const opened = since === undefined ? undefined : await model.open(since, { signal: call.signal })
        const form = { ring, parts, since: opened?.source }
        return upload(call, form, model, (source) => model.contributeFrom(source, options)).finally(() =>
          opened?.release(),
        )
      }),
  }

  const withoutQuery: Record<string, Route> = {
    'GET /v1/status': () => node.status(),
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
    'POST /v1/gc': async (call) => node.gc(await call.json(BODIES.gc)),
    'POST /v1/rings': (call) => rings.serve(call),
    'PUT /v1/clients/*': async (call, client) => clients.holds(client, await call.json(BODIES.holds)),
    'PUT /v1/clients/*/failure': async (call, client) => clients.fails(client, await call.json(FAILURE)),
    'GET /v1/models/*': (call, name) =>
      held(name).version ?? held(name).readSource(({ version }) => version, { signal: call.signal }),
    ...channelRoutes({ node, held, select }),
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
