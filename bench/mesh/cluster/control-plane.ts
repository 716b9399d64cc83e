// etcd, the API server and the controllers of Kubernetes, on loopback.
import { spawn } from 'node:child_process'
import { generateKeyPairSync, randomUUID } from 'node:crypto'
import { openSync, writeFileSync } from 'node:fs'
import { join } from 'node:path'
import { until } from '../common.js'

export async function api<Reply>(path: string, method = 'GET', body?: object): Promise<Reply> {
  const headers = { 'content-type': method === 'PATCH' ? 'application/merge-patch+json' : 'application/json' }
  const response = await fetch(`http://127.0.0.1:8001${path}`, { method, headers, body: JSON.stringify(body) })
  if (!response.ok) throw new Error(`${method} ${path}: ${await response.text()}`)
  return (await response.json()) as Reply
}

/** Sets KUBECONFIG. `address` is only announced, since the API server refuses to announce a loopback one. */
export async function startControlPlane(dir: string, address: string): Promise<void> {
  const write = (name: string, text: string): string => {
    writeFileSync(join(dir, name), text, { mode: 0o600 })
    return join(dir, name)
  }
  const start = (line: string): void => {
    const [program, ...args] = line.split(/\s+/)
    const log = openSync(join(dir, `${program}.log`), 'w')
    spawn(program, args, { stdio: ['ignore', log, log] })
  }
  const token = randomUUID()
  const { privateKey } = generateKeyPairSync('rsa', { modulusLength: 2048 })
  const key = write('key.pem', privateKey.export({ type: 'pkcs1', format: 'pem' }).toString())
  const cluster = { server: 'https://127.0.0.1:6443', 'certificate-authority': join(dir, 'apiserver.crt') }
  const config = {
    apiVersion: 'v1',
    kind: 'Config',
    clusters: [{ name: 'test', cluster }],
    users: [{ name: 'test', user: { token } }],
    contexts: [{ name: 'test', context: { cluster: 'test', user: 'test' } }],
    'current-context': 'test',
  }
  process.env.KUBECONFIG = write('kubeconfig', JSON.stringify(config))

  start(`etcd --data-dir=${dir}/etcd --listen-client-urls=http://127.0.0.1:2379
    --advertise-client-urls=http://127.0.0.1:2379 --listen-peer-urls=http://127.0.0.1:2380`)
  start(`kube-apiserver --etcd-servers=http://127.0.0.1:2379 --cert-dir=${dir} --bind-address=127.0.0.1
    --advertise-address=${address} --endpoint-reconciler-type=none --service-cluster-ip-range=10.96.0.0/24
    --token-auth-file=${write('tokens', `${token},admin,1,system:masters`)} --service-account-issuer=test
    --service-account-key-file=${key} --service-account-signing-key-file=${key}`)
  await until('the API server is up', 300, () => succeeds('kubectl get namespace default'))
  start('kubectl proxy --address=127.0.0.1 --port=8001')
  start(`kube-controller-manager --kubeconfig=${process.env.KUBECONFIG} --leader-elect=false --secure-port=0
    --controllers=deployment,replicaset,job,endpointslice,garbagecollector,serviceaccount`)
  await until('the controllers run', 300, () => succeeds('kubectl get serviceaccount default'))
  await api('/api/v1/nodes', 'POST', { metadata: { name: 'node' } })
}

const succeeds = (line: string): Promise<boolean> =>
  new Promise((resolve) =>
    spawn('sh', ['-c', `sleep 2; ${line}`], { stdio: 'ignore' }).on('exit', (code) => resolve(code === 0)),
  )
