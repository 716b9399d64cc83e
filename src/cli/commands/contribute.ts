import { nameVersion, shortId } from '../../daemon/node-log.js'
import { formatBytes } from '../../errors.js'
import type { Contribution } from '../../node/api.js'
import { call, modelPath } from '../client.js'
import type { Context } from '../context.js'
import { withCheckpointFor } from '../next-version.js'
import { type ReadingOptions, uploadOf } from '../weights-input.js'

interface ContributeOptions extends ReadingOptions {
  base: string
  samples?: number
  wait?: boolean
  timeout?: number
  partial?: boolean
}

function fate({ status, version }: Contribution): string {
  if (version) return `was merged into ${nameVersion(version)}`
  if (status === 'received') return 'is with a writer, and waits for the round to close'
  return 'is stored here, and will be offered until a writer answers'
}

export function contribute(context: Context, model: string, path: string, options: ContributeOptions): Promise<void> {
  const { base, samples, wait, timeout, partial } = options
  return withCheckpointFor(context, model, path, options, async (checkpoint) => {
    context.out.note(...checkpoint.notes)
    const upload = uploadOf(context, checkpoint, {})
    const request = { query: { base, samples, wait, timeout, partial }, ...upload }
    const sent = await call<Contribution>(context, `POST ${modelPath(model, 'contributions')}`, request)
    context.out.result(sent, `Contribution ${shortId(sent.id)} (${formatBytes(sent.bytes)}) ${fate(sent)}.`)
  })
}
