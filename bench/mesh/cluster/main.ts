// Runs the commands of docs/guides/cluster.md and the recipes in deploy/, in namespaces that reach nothing else.
// It needs root and iproute2. For Kubernetes, the PATH must have etcd, kube-apiserver, kube-controller-manager, kubectl
// and nginx; for Slurm, slurmctld, slurmd and their clients. IMAGE is a folder, which is built if it is missing.
// Usage: node dist/bench/mesh/cluster/main.js kubernetes|slurm [IMAGE] [REPLICAS]
import { execFileSync, spawnSync } from 'node:child_process'
import { chmodSync, existsSync } from 'node:fs'
import { join, resolve } from 'node:path'
import { scratchDir } from '../common.js'
import { Lan } from '../namespaces.js'
import { buildImage } from './image.js'
import { kubernetes } from './kubernetes.js'
import { RESOLVER } from './pod.js'
import { slurm } from './slurm.js'

const dir = scratchDir()
chmodSync(dir, 0o755)
const [scheduler, image = join(dir, 'image'), replicas = '20'] = process.argv.slice(2)
if (scheduler !== 'kubernetes' && scheduler !== 'slurm') throw new Error('Say which: kubernetes or slurm.')

// It runs again as the first process of new namespaces, so that all it starts ends with it.
if (process.pid !== 1) {
  if (!existsSync(image)) buildImage(resolve(image))
  const isolate = ['--net', '--uts', '--pid', '--kill-child', '--mount-proc']
  const again = [process.execPath, process.argv[1], scheduler, resolve(image), replicas]
  process.exit(spawnSync('unshare', [...isolate, ...again], { stdio: 'inherit' }).status ?? 1)
}

Object.assign(process.env, { HOME: dir, PATH: `${image}/bin:${process.env.PATH}` })
const sh = async (script: string): Promise<string> => execFileSync('sh', ['-ec', script]).toString()
await sh('ip link set lo up')
const lan = await Lan.make()
await lan.plug({ pid: 1, enter: [], sh, remove() {} }, `${RESOLVER}/24`)
await (scheduler === 'slurm' ? slurm(dir, lan) : kubernetes(dir, lan, Number(replicas)))
process.exit()
