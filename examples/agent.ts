// An agent that answers HTTP requests while its weights change. Usage: WEIGHTSYNC_JOIN=TICKET node agent.js [PORT]
// It serves the model "policy", a line: GET /?x=2 answers y = weight * x + bias, and the version that it used.
import { once } from 'node:events'
import { createServer } from 'node:http'
import type { AddressInfo } from 'node:net'
import { createNode, type View, WeightSyncError } from 'weightsync'

// With no ticket a node would found a mesh of its own. An empty one is refused.
const node = await createNode({ join: process.env.WEIGHTSYNC_JOIN ?? '', models: ['policy'] })
const policy = node.model('policy')
policy.addEventListener('version', ({ detail }) => console.log(`now serving version ${detail.version.seq}`))

function infer({ tensors, version }: View, x: number): object {
  const [weight, bias] = ['weight', 'bias'].map((name) => tensors.get(name)?.data)
  if (!(weight instanceof Float32Array && bias instanceof Float32Array))
    throw new Error('Expected F32 weight and bias.')
  return { y: weight[0] * x + bias[0], version: version.seq }
}

async function answer(query: URLSearchParams): Promise<[status: number, body: object]> {
  const x = Number(query.get('x') || Number.NaN)
  if (!Number.isFinite(x)) return [400, { error: 'Give a number, as in /?x=2.' }]
  try {
    // Within `read` no update is applied, so both tensors are of one version.
    return [200, await policy.read((view) => infer(view, x), { signal: AbortSignal.timeout(10_000) })]
  } catch (error) {
    // Before the first version has arrived, `read` fails with a WeightSyncError.
    return [error instanceof WeightSyncError ? 503 : 500, { error: (error as Error).message }]
  }
}

const server = createServer(async (request, response) => {
  const [status, body] = await answer(new URLSearchParams(request.url?.split('?')[1]))
  response.writeHead(status, { 'content-type': 'application/json' }).end(`${JSON.stringify(body)}\n`)
})
const stopping = Promise.race([once(process, 'SIGINT'), once(process, 'SIGTERM')])
await once(server.listen(Number(process.argv[2] ?? 0), '127.0.0.1'), 'listening')
console.log(`http://127.0.0.1:${(server.address() as AddressInfo).port}/`)

await stopping
await once(server.close(), 'close')
await node.stop()
