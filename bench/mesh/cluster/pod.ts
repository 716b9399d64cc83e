// A pod as processes: a network namespace for it, and mount, PID and host name namespaces for each container.
import { type ChildProcess, spawn } from 'node:child_process'
import { once } from 'node:events'
import { chmodSync, chownSync, mkdirSync, openSync, readFileSync, writeFileSync } from 'node:fs'
import { join } from 'node:path'
import { until } from '../common.js'
import { type Host, type Lan, makeHost } from '../namespaces.js'
import { api } from './control-plane.js'

export const CORE = '/api/v1/namespaces/default'
export const RESOLVER = '10.7.0.1'
const RESOLV_CONF = `nameserver ${RESOLVER}
search default.svc.cluster.local svc.cluster.local cluster.local
options ndots:5`

interface Probe {
  httpGet: { path: string; port: string }
  failureThreshold: number
}
interface Container {
  name: string
  image: string
  command?: string[]
  args?: string[]
  env?: { name: string; value: string }[]
  ports?: { name: string; containerPort: number }[]
  volumeMounts: { name: string; mountPath: string; readOnly?: boolean }[]
  securityContext?: { runAsUser?: number; runAsGroup?: number; readOnlyRootFilesystem?: boolean }
  startupProbe?: Probe
  livenessProbe?: Probe
  readinessProbe?: Probe
}
interface Volume {
  name: string
  secret?: { secretName: string; defaultMode: number; items: { key: string; path: string }[] }
  configMap?: { name: string }
}
export interface Manifest {
  metadata: { name: string; deletionTimestamp?: string }
  spec: {
    nodeName?: string
    securityContext: { fsGroup: number }
    initContainers?: Container[]
    containers: Container[]
    volumes: Volume[]
  }
}
export interface Image {
  entrypoint?: string[]
  folder?: string
  env: Record<string, string>
}
export interface Machine {
  dir: string
  lan: Lan
  /** By the last part of their names. */
  images: Record<string, Image>
}

const quoted = (word: string): string => `'${word.replaceAll("'", `'\\''`)}'`

export class Pod {
  readonly name: string
  readonly dir: string
  readonly ip: string
  readonly processes = new Map<string, ChildProcess>()
  readonly #spec: Manifest['spec']
  readonly #machine: Machine
  readonly #failures = new Map<Probe, number>()
  #host?: Host

  constructor({ metadata, spec }: Manifest, ip: string, machine: Machine) {
    this.name = metadata.name
    this.dir = join(machine.dir, this.name)
    this.ip = ip
    this.#spec = spec
    this.#machine = machine
  }

  /** Init containers are taken to be sidecars. */
  async start(): Promise<void> {
    this.#host = await makeHost()
    await this.#machine.lan.plug(this.#host, `${this.ip}/24`)
    await this.#host.sh(`echo '${RESOLV_CONF}' > /run/resolv.conf; echo ${this.ip} ${this.name} >> /run/hosts`)
    for (const volume of this.#spec.volumes) await this.#makeVolume(volume)
    for (const sidecar of this.#spec.initContainers ?? []) {
      this.#run(sidecar)
      await until(`${this.name} has started`, 600, () => this.#passes(sidecar, sidecar.startupProbe))
    }
    for (const container of this.#spec.containers) this.#run(container)
  }

  /** A probe that has passed counts as passing until it has failed `failureThreshold` times in a row. */
  async passes(kind: 'readinessProbe' | 'livenessProbe'): Promise<boolean> {
    const verdicts = [...(this.#spec.initContainers ?? []), ...this.#spec.containers].map(async (container) => {
      const probe = container[kind]
      if (!probe) return true
      this.#failures.set(
        probe,
        (await this.#passes(container, probe)) ? 0 : (this.#failures.get(probe) ?? Infinity) + 1,
      )
      return (this.#failures.get(probe) as number) < probe.failureThreshold
    })
    return !(await Promise.all(verdicts)).includes(false)
  }

  /** Sidecars go last. Returns the containers that had to be killed after their 30 seconds. */
  async stop(): Promise<string[]> {
    const killed: string[] = []
    for (const group of [this.#spec.containers, this.#spec.initContainers ?? []]) {
      const stopping = group.map(async ({ name }) => {
        const child = this.processes.get(name)
        if (!child || child.exitCode !== null || child.signalCode) return
        const timer = setTimeout(() => killed.push(name) && child.kill('SIGKILL'), 30_000)
        process.kill(this.#firstProcess(name), 'SIGTERM')
        await once(child, 'exit')
        clearTimeout(timer)
      })
      await Promise.all(stopping)
    }
    await this.#host?.sh('ip link set eth0 down')
    return killed
  }

  /** The words that run a command in a container, as `kubectl exec` does. */
  exec(name: string): string[] {
    const pid = this.#firstProcess(name)
    const env = readFileSync(`/proc/${pid}/environ`, 'utf8').split('\0').filter(Boolean)
    const user = /^Uid:\s+(\d+)/m.exec(readFileSync(`/proc/${pid}/status`, 'utf8'))?.[1]
    return ['nsenter', `--target=${pid}`, '--all', `--setuid=${user}`, `--setgid=${user}`, 'env', '-i', ...env]
  }

  log = (name: string): string => readFileSync(join(this.dir, `${name}.log`), 'utf8')

  #firstProcess(name: string): number {
    const pid = this.processes.get(name)?.pid
    return Number.parseInt(readFileSync(`/proc/${pid}/task/${pid}/children`, 'utf8'), 10)
  }

  async #passes({ ports }: Container, probe?: Probe): Promise<boolean> {
    if (!probe) return true
    const port = ports?.find(({ name }) => name === probe.httpGet.port)?.containerPort
    const url = `http://${this.ip}:${port}${probe.httpGet.path}`
    return fetch(url, { signal: AbortSignal.timeout(5000) }).then(
      async (response) => Boolean(await response.text()) && response.ok,
      () => false,
    )
  }

  async #makeVolume({ name, secret, configMap }: Volume): Promise<void> {
    const folder = join(this.dir, name)
    mkdirSync(folder, { recursive: true })
    chownSync(folder, 0, this.#spec.securityContext.fsGroup)
    chmodSync(folder, 0o2777)
    if (!secret && !configMap) return
    const source = secret ? `secrets/${secret.secretName}` : `configmaps/${configMap?.name}`
    const { data } = await api<{ data: Record<string, string> }>(`${CORE}/${source}`)
    for (const { key, path } of secret?.items ?? Object.keys(data).map((key) => ({ key, path: key })))
      writeFileSync(join(folder, path), data[key], { encoding: secret ? 'base64' : 'utf8', mode: secret?.defaultMode })
  }

  #run({ name, image: reference, command, args = [], env = [], volumeMounts, securityContext = {} }: Container): void {
    const image = this.#machine.images[reference.replace(/^.*\/|:.*/g, '')]
    const { runAsUser = 0, runAsGroup = 0, readOnlyRootFilesystem } = securityContext
    const mounts = volumeMounts.map(
      ({ name, mountPath, readOnly }) =>
        `mount --mkdir --bind -o ${readOnly ? 'ro' : 'rw'} ${this.dir}/${name} ${mountPath}`,
    )
    const variables = [...Object.entries(image.env), ...env.map(({ name, value }) => [name, value])]
    const words = [...variables.map((pair) => pair.join('=')), ...(command ?? image.entrypoint ?? []), ...args]
    const script = `hostname ${this.name}
      for folder in /run /srv /var/lib /var/cache; do mount -t tmpfs -o mode=755 tmpfs $folder; done
      ${mounts.join('\n')}
      ${readOnlyRootFilesystem ? 'mount -o remount,bind,ro /' : ''}
      cd ${image.folder ?? '/'}
      exec setpriv --reuid ${runAsUser} --regid ${runAsGroup} --groups ${this.#spec.securityContext.fsGroup} \\
        --pdeathsig keep env -i ${words.map(quoted).join(' ')}`
    const [program, ...enter] = this.#host?.enter ?? []
    const isolate = ['unshare', '--mount', '--uts', '--pid', '--kill-child', '--mount-proc']
    const log = openSync(join(this.dir, `${name}.log`), 'w')
    this.processes.set(name, spawn(program, [...enter, ...isolate, 'sh', '-ec', script], { stdio: ['pipe', log, log] }))
  }
}
