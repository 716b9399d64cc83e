// Stands in for the scheduler, the kubelet and the cluster's DNS. It restarts no container.
import { setTimeout as delay } from 'node:timers/promises'
import { check } from '../common.js'
import { api } from './control-plane.js'
import { serveDns } from './dns.js'
import { CORE, type Machine, type Manifest, Pod, RESOLVER } from './pod.js'

interface Slice {
  metadata: { labels: Record<string, string> }
  endpoints: { addresses: string[]; conditions: { ready: boolean } }[] | null
}

export class Kubelet {
  /** Those whose containers run. */
  readonly pods = new Set<Pod>()
  readonly #known = new Map<string, Manifest>()
  readonly #machine: Machine
  #slices: Slice[] = []

  constructor(machine: Machine) {
    this.#machine = machine
    serveDns(RESOLVER, (name) => this.endpoints(/^(.*)\.default\.svc\.cluster\.local$/.exec(name)?.[1]))
    void this.#watch()
  }

  /** The ready addresses of a Service, as the real controller has them. */
  endpoints(service?: string): string[] {
    return this.#slices
      .filter(({ metadata }) => metadata.labels['kubernetes.io/service-name'] === service)
      .flatMap(({ endpoints }) => endpoints ?? [])
      .flatMap(({ addresses, conditions }) => (conditions.ready ? addresses : []))
  }

  async #watch(): Promise<void> {
    for (; ; await delay(1000)) {
      this.#slices = (await api<{ items: Slice[] }>('/apis/discovery.k8s.io/v1/endpointslices')).items
      for (const manifest of (await api<{ items: Manifest[] }>(`${CORE}/pods`)).items) {
        const isNew = !this.#known.has(manifest.metadata.name)
        this.#known.set(manifest.metadata.name, manifest)
        // No address is used twice.
        if (isNew) void this.#tend(new Pod(manifest, `10.7.0.${this.#known.size + 10}`, this.#machine))
      }
    }
  }

  async #tend(pod: Pod): Promise<void> {
    const path = `${CORE}/pods/${pod.name}`
    const report = (phase: string, isReady: boolean): Promise<unknown> => {
      const conditions = [{ type: 'Ready', status: isReady ? 'True' : 'False', lastTransitionTime: new Date() }]
      return api(`${path}/status`, 'PATCH', { status: { phase, podIP: pod.ip, podIPs: [{ ip: pod.ip }], conditions } })
    }
    await api(`${path}/binding`, 'POST', { metadata: { name: pod.name }, target: { name: 'node' } })
    await report('Pending', false)
    await pod.start()
    await report('Running', false)
    this.pods.add(pod)
    for (let was = false; !this.#known.get(pod.name)?.metadata.deletionTimestamp; await delay(2000)) {
      for (const [name, { exitCode }] of pod.processes)
        if (exitCode !== null) throw new Error(`${name} in ${pod.name} exited with ${exitCode}:\n${pod.log(name)}`)
      const isReady = await pod.passes('readinessProbe')
      if (was && !isReady) console.log(`${pod.name} is no longer ready.`)
      if (isReady !== was) await report('Running', isReady)
      was = isReady
    }
    this.pods.delete(pod)
    const killed = await pod.stop()
    if (killed.length > 0 || pod.processes.get('weightsync')?.exitCode !== 0)
      check(`${pod.name} stops cleanly (killed: ${killed})`, false)
    await report('Failed', false)
    await api(`${path}?gracePeriodSeconds=0`, 'DELETE')
  }
}
