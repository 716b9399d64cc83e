// The routes of channels, holds and deletion.
import { z } from 'zod'
import type { HostedModel, HostedNode } from '../../node/daemon-api.js'
import type { Route } from './call.js'
import { BODIES } from './parameters.js'

const promotion = BODIES.rollback.omit({ version: true, expect: true }).extend({
  at: z.optional(BODIES.rollback.shape.version),
})

interface ChannelRoutesNeeds {
  node: HostedNode
  held(name: string): HostedModel
  select(name: string, given: number | string | undefined): number | string | undefined
}

export function channelRoutes({ node, held, select }: ChannelRoutesNeeds): Record<string, Route> {
  return {
    'GET /v1/models/*/channels': (_, name) => ({ channels: node.model(name).channels() }),
    'PUT /v1/models/*/channels/*': async (call, name, channel) => {
      const { at, ...waiting } = await call.json(promotion)
      const options = { ...waiting, signal: call.signal, onProgress: call.progress() }
      return held(name).promote(channel, { ...options, at: at === 'head' ? undefined : select(name, at) })
    },
    'DELETE /v1/models/*/channels/*': ({ signal }, name, channel) => held(name).clearChannel(channel, { signal }),
    'PUT /v1/models/*/hold': ({ signal }, name) => held(name).hold({ signal }),
    'DELETE /v1/models/*/hold': async ({ signal }, name) => ({ wasHeld: await held(name).resume({ signal }) }),
    'DELETE /v1/models/*': ({ signal }, name) => held(name).delete({ signal }),
  }
}
