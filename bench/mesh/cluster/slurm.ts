// The page's command for Slurm, under a real controller, with a slurmd in each of three namespaces.
import { spawn } from 'node:child_process'
import { mkdirSync, readdirSync, readFileSync, writeFileSync } from 'node:fs'
import { join, resolve } from 'node:path'
import { check } from '../common.js'
import { type Lan, makeHost } from '../namespaces.js'
import { serveDns } from './dns.js'
import { blocksOf, run } from './page.js'
import { RESOLVER } from './pod.js'

const NODES = ['node1', 'node2', 'node3', 'node4']
const addressOf = (name: string): string => `10.7.0.${NODES.indexOf(name) + 2}`

const TRAIN = `import numpy, weightsync
mesh = weightsync.connect()
for step in range(3):
    print("acks", len(mesh.publish("policy", {"weight": numpy.full(4, step, "f4")}, wait_for=3).acks), flush=True)
`
const ROLLOUTS = `import weightsync
for version, changed in weightsync.connect().updates("policy"):
    print("holds", changed["weight"][0], flush=True)
`

export async function slurm(dir: string, lan: Lan): Promise<void> {
  const [home, scratch] = [join(dir, 'shared'), join(dir, 'scratch')]
  for (const folder of [home, scratch]) mkdirSync(folder)
  Object.assign(process.env, { SLURM_CONF: join(dir, 'slurm.conf'), TMPDIR: scratch })
  const settings = `ClusterName=test SlurmctldHost=head(${RESOLVER}) AuthType=auth/none CredType=cred/none
    ProctrackType=proctrack/linuxproc TaskPlugin=task/none MpiDefault=none ReturnToService=2 MailProg=/bin/true
    StateSaveLocation=${dir}/state SlurmdSpoolDir=/run/slurmd SlurmctldPidFile=${dir}/pid SlurmdPidFile=/run/pid
    SlurmctldLogFile=${dir}/slurmctld.log SlurmdLogFile=${dir}/%n.log MessageTimeout=60`
  const layout = `NodeName=${NODES} CPUs=1\nPartitionName=all Nodes=ALL Default=YES\n`
  writeFileSync(join(dir, 'slurm.conf'), `${settings.replace(/\s+/g, '\n')}\n${layout}`)
  writeFileSync(join(home, 'train.py'), TRAIN)
  writeFileSync(join(home, 'rollouts.py'), ROLLOUTS)

  serveDns(RESOLVER, (name) => (NODES.includes(name) ? [addressOf(name)] : name === 'head' ? [RESOLVER] : []))
  await run(`hostname head; echo nameserver ${RESOLVER} > resolv.conf; mount --bind resolv.conf /etc/resolv.conf`, dir)
  spawn('slurmctld', ['-D'], { stdio: 'ignore' })
  for (const name of NODES) {
    const host = await makeHost()
    await lan.plug(host, `${addressOf(name)}/24`)
    const script = `echo nameserver ${RESOLVER} > /run/resolv.conf; hostname ${name}; exec slurmd -D`
    spawn(host.enter[0], [...host.enter.slice(1), 'unshare', '--uts', 'sh', '-c', script], { stdio: 'ignore' })
  }
  await run(`cp ${resolve('deploy/weightsync.sbatch')} .; until scontrol ping >/dev/null; do sleep 1; done`, home)

  await run(`export SBATCH_WAIT=1\n${blocksOf('Slurm')[0]}`, home)
  const output = readFileSync(join(home, 'slurm-1.out'), 'utf8')
  console.log(output)
  check('three followers ack each step', output.match(/^acks 3$/gm)?.length === 3)
  check('each of them held the last', output.match(/holds 2\.0$/gm)?.length === 3)
  const failed = await run("sbatch --wait weightsync.sbatch 'exit 3' 'sleep 600' >/dev/null || echo $?", home)
  check("a job has its trainer's exit code", failed.trim() === '3')
  await run('while squeue --noheader | grep -q .; do sleep 1; done', home)
  const left = [...readdirSync(scratch), ...readdirSync(home).filter((name) => name.startsWith('.'))]
  check(`no ticket or data folder is left ${left}`, left.length === 0)
}
