import { formatBytes } from '../../errors.js'
import type { Contribution } from '../../node/api.js'
import { nameVersion, shortId } from '../../node/sinks/sink.js'
import { call, modelPath } from '../client.js'
import type { Context } from '../context.js'
import { withCheckpointFor } from '../next-version.js'
import { type ReadingOptions, uploadOf } from '../weights-input.js'

interface ContributeOptions extends ReadingOptions {
  base: string
  samples?: number
  metric?: string[]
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
  const { base, samples, metric: metrics, wait, timeout, partial } = options
  // The node casts, since it must see the steps that casting would round away.
  const { dtype, keepDtype, ...uncast } = options
  return withCheckpointFor(
    context,
    model,
    path,
    { ...(dtype ? uncast : options), weightsOnly: true },
    async (checkpoint) => {
      context.out.note(...checkpoint.notes)
      const upload = uploadOf(context, checkpoint, {})
      const request = { query: { base, samples, metrics, wait, timeout, partial, dtype, keepDtype }, ...upload }
      const sent = await call<Contribution>(context, `POST ${modelPath(model, 'contributions')}`, request)
      context.out.result(
        sent,
        `Contribution ${shortId(sent.id)} (${formatBytes(sent.bytes)}${sent.lossy ? ', lossy' : ''}) ${fate(sent)}.`,
      )
    },
  )
}
