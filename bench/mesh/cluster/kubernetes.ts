// The page's commands for Kubernetes, with what should follow from each.
import { execFileSync } from 'node:child_process'
import { mkdirSync, writeFileSync } from 'node:fs'
import { join, resolve } from 'node:path'
import { setTimeout as delay } from 'node:timers/promises'
import { check, secondsSince, show, until } from '../common.js'
import type { Lan } from '../namespaces.js'
import { startControlPlane } from './control-plane.js'
import { instructions } from './image.js'
import { Kubelet } from './kubelet.js'
import { blocksOf, run } from './page.js'
import { type Pod, RESOLVER } from './pod.js'

interface Step {
  digest: string
  seq?: number
  acks?: number
  error?: string
}

const stepsOf = (trainer: Pod): Step[] => (trainer.log('trainer').match(/^\{.*\n/gm) ?? []).map((it) => JSON.parse(it))

async function stepAt(trainer: Pod, index: number): Promise<Step> {
  await until('the trainer has published', 400, () => stepsOf(trainer).length > index)
  show({ ...stepsOf(trainer)[index], digest: undefined })
  return stepsOf(trainer)[index]
}

function publish(trainer: Pod, options: object): Promise<Step> {
  trainer.processes.get('trainer')?.stdin?.write(`${JSON.stringify(options)}\n`)
  return stepAt(trainer, stepsOf(trainer).length)
}

const ask = ({ ip }: Pod, path: string): Promise<Response> => fetch(`http://${ip}:8080${path}`, { method: 'POST' })

export async function kubernetes(dir: string, lan: Lan, replicas: number): Promise<void> {
  const standIns = resolve('bench/mesh/cluster')
  mkdirSync(join(dir, 'bin'))
  writeFileSync(join(dir, 'bin/vllm'), `#!/bin/sh\nexec python ${standIns}/vllm.py "$@"\n`, { mode: 0o755 })
  const env = { PATH: `${dir}/bin:${process.env.PATH}` }
  const weightsync = {
    entrypoint: JSON.parse(instructions('ENTRYPOINT')[0]),
    env: { ...env, ...Object.fromEntries(instructions('ENV').map((line) => line.split('='))) },
  }
  await startControlPlane(dir, RESOLVER)
  const images = { weightsync, trainer: { env, folder: standIns }, 'vllm-openai': { env }, nginx: { env } }
  const kubelet = new Kubelet({ dir, lan, images })

  const home = join(dir, 'cluster')
  const pods = (app: string): Pod[] => [...kubelet.pods].filter(({ name }) => name.startsWith(app))
  const follow = async (script: string): Promise<string> => {
    // `kubectl exec` needs a real kubelet.
    const exec = (): string => pods('engine')[0].exec('weightsync').join(' ')
    writeFileSync(join(dir, 'bin/in-engine'), `#!/bin/sh\nexec ${script.includes(' exec ') ? exec() : ''} "$@"\n`)
    const asRun = script.replace('kubectl exec deployment/engine -c weightsync --', `sh ${dir}/bin/in-engine`)
    return run(asRun.replace('--replicas=20', `--replicas=${replicas}`), home)
  }
  const allServe = async (count: number, { digest }: Step): Promise<boolean> => {
    const answers = await Promise.all(pods('engine').map(async (pod) => (await ask(pod, '/v1/completions')).text()))
    return answers.length === count && answers.every((answer) => answer === digest)
  }
  const othersOf = (pod: Pod): number => {
    const [program, ...args] = pod.exec('weightsync')
    return JSON.parse(execFileSync(program, [...args, 'weightsync', 'status', '--json']).toString()).peers.length
  }

  await run(blocksOf('Make the mesh')[0], process.cwd())
  await follow('kubectl apply -k . --dry-run=server --validate=strict --warnings-as-errors')
  const [apply, status] = blocksOf('Start')
  await follow(apply)
  let [trainer] = pods('trainer')
  let step = await stepAt(trainer, 0)
  check('the first publish waits for the engine, which serves its bits', step.acks === 1 && (await allServe(1, step)))
  await follow(status)
  const [engine] = pods('engine')
  check('the liveness probes pass', (await trainer.passes('livenessProbe')) && (await engine.passes('livenessProbe')))
  check("the proxy hides vLLM's own routes", (await ask(engine, '/pause')).status === 404)

  const [up, down] = blocksOf('Scale')
  const start = performance.now()
  const scaling = follow(up)
  await until('a new engine has joined', 300, () => pods('engine').some((pod) => pod !== engine && hasMirror(pod)))
  // Only shown: this fails with `not_serving` unless that engine has come up meanwhile.
  await publish(trainer, { wait: true })
  step = await publish(trainer, { wait_for: 1 })
  check('a wait for a number is not failed by engines that are starting', !step.error)
  await scaling
  show({ replicas, secondsToScale: secondsSince(start) })
  step = await publish(trainer, { wait: true })
  check(`${replicas} engines ack a step, and serve it`, step.acks === replicas && (await allServe(replicas, step)))
  await until('the Service for requests has them all', 60, () => kubelet.endpoints('engine').length === replicas)

  const stalled = pods('engine')[1]
  await ask(stalled, '/v1/stall')
  const waiting = publish(trainer, { wait: true })
  await until('that engine has stalled', 120, () => stalled.log('vllm').includes('stalled'))
  await delay(10_000)
  check('an engine that reloads for 10 s still gets requests', kubelet.endpoints('engine').includes(stalled.ip))
  await follow(`kubectl delete pod ${stalled.name}`)
  step = await waiting
  check('a pod that is stopped in mid-wait is let go', (step.acks ?? 0) >= replicas - 1)
  await follow('kubectl rollout status deployment/engine')
  check('its replacement serves that step', await allServe(replicas, step))

  const [old, last] = [trainer, step.seq ?? 0]
  await follow(blocksOf('Replace the trainer')[0])
  await until('a new trainer runs', 300, () => pods('trainer').length > 0)
  trainer = pods('trainer')[0]
  step = await stepAt(trainer, 0)
  check('a new trainer, with no disk and a new address, goes on', trainer.ip !== old.ip && step.seq === last + 1)
  step = await publish(trainer, { wait: true })
  check('all engines follow it', step.acks === replicas && (await allServe(replicas, step)))

  await follow(down)
  await until('the other pods have gone', 300, () => kubelet.endpoints('weightsync').length === 2)
  step = await publish(trainer, { wait: true })
  check('one engine is left to ack', step.acks === 1 && (await allServe(1, step)))
  check('those that have gone are forgotten', othersOf(trainer) === 1 && othersOf(pods('engine')[0]) === 1)

  await follow('kubectl delete job trainer --cascade=foreground\nkubectl rollout restart deployment/engine')
  await follow('kubectl rollout status deployment/engine')
  await until('the old pod has gone', 60, () => pods('engine').length === 1)
  check('with no trainer, the weights outlive a rolling restart', await allServe(1, step))
}

const hasMirror = (pod: Pod): boolean => pod.log('weightsync').includes('"event":"mirror"')
