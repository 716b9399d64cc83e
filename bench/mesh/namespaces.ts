// Hosts in network namespaces, joined to one another and to nothing else. Each lives as long as a process that waits on
// a pipe from this one, so nothing is left behind however this one ends. It needs Linux, root, iproute2 and nftables,
// and for `delayMs` vde-switch and vde-wirefilter.
import { execFile, spawn } from 'node:child_process'
import { once } from 'node:events'
import { promisify } from 'node:util'

/** Its own /run is scratch space, and its own /etc/hosts is the only source of names. */
const SET_UP = `set -e
ip link set lo up
mount -t tmpfs tmpfs /run
echo '127.0.0.1 localhost' > /run/hosts
echo 'nameserver 127.0.0.1' > /run/resolv.conf
mount --bind /run/hosts /etc/hosts
mount --bind /run/resolv.conf /etc/resolv.conf
echo ready
exec cat`

export interface Host {
  readonly pid: number
  /** Put it before a command and its arguments to run them on this host, under the same process id. */
  readonly enter: string[]
  /** Runs a shell script there, and returns what it printed. */
  sh(script: string): Promise<string>
  /** The namespaces go once the processes that were started there have ended too. */
  remove(): void
}

export async function makeHost(): Promise<Host> {
  const holder = spawn('unshare', ['--net', '--mount', 'sh', '-c', SET_UP], { stdio: ['pipe', 'pipe', 'inherit'] })
  const failed = once(holder, 'exit').then(() => Promise.reject(new Error('Cannot make a namespace. It takes root.')))
  await Promise.race([once(holder.stdout, 'data'), failed])
  const pid = holder.pid as number
  const enter = ['nsenter', `--target=${pid}`, '--net', '--mount', '--']
  return {
    pid,
    enter,
    sh: async (script) => (await promisify(execFile)(enter[0], [...enter.slice(1), 'sh', '-ec', script])).stdout,
    remove: () => void holder.stdin.end(),
  }
}

/** A switch. Faults are made here, between the hosts, so that neither kernel knows of them. */
export class Lan {
  readonly #host: Host
  readonly #name: string
  readonly #ports = new Map<Host, string>()
  readonly #pipes: { end(): void }[] = []

  private constructor(host: Host, name: string) {
    this.#host = host
    this.#name = name
  }

  /** `name` is what each host calls its interface to this switch. */
  static async make(name = 'eth0'): Promise<Lan> {
    const host = await makeHost()
    await host.sh('ip link add lan up type bridge mcast_snooping 0')
    return new Lan(host, name)
  }

  /** `address` has a prefix length, as in 10.7.0.1/24. `delayMs` holds up each packet, in either direction. */
  async plug(host: Host, address: string, { delayMs = 0 } = {}): Promise<void> {
    const port = `port${this.#ports.size}`
    this.#ports.set(host, port)
    await this.#host.sh(`ip link add ${port} up master lan type veth peer name ${this.#name} netns ${host.pid}`)
    await host.sh(`ip address add ${address} dev ${this.#name} ${address.includes(':') ? 'nodad' : ''}
      ip link set ${this.#name} up`)
    if (delayMs > 0) await this.#delay(host, port, delayMs)
  }

  /** Silently drops all that passes between these hosts and the others, until `heal`. */
  async partition(side: Host[]): Promise<void> {
    const ports = `{ ${side.map((host) => this.#ports.get(host)).join(', ')} }`
    await this.#filter(`iifname ${ports} oifname != ${ports} drop; iifname != ${ports} oifname ${ports} drop`)
  }

  /** Drops this share of the IP packets, in each direction, until `heal`. */
  async lose(percent: number): Promise<void> {
    const ports = `{ ${[...this.#ports.values()].join(', ')} }`
    await this.#filter(`iifname ${ports} ether type { ip, ip6 } numgen random mod 100 < ${percent} drop`)
  }

  async heal(): Promise<void> {
    await this.#host.sh('nft flush ruleset')
  }

  remove(): void {
    for (const pipe of this.#pipes) pipe.end()
    this.#host.remove()
  }

  async #filter(rules: string): Promise<void> {
    await this.#host.sh(
      `nft 'table bridge faults { chain forward { type filter hook forward priority 0; ${rules}; }; }'`,
    )
  }

  /** In user space, since not every kernel has netem. */
  async #delay(host: Host, port: string, ms: number): Promise<void> {
    await this.#host.sh(`ip link add ${port}-side up type bridge mcast_snooping 0
      ip link set ${port} master ${port}-side
      ip tuntap add ${port}-a mode tap && ip link set ${port}-a up master ${port}-side
      ip tuntap add ${port}-b mode tap && ip link set ${port}-b up master lan`)
    this.#ports.set(host, `${port}-b`)
    // Both programs end when their input does.
    const script = `exec 3<&0
      cat <&3 | vde_switch --hub --tap ${port}-a --sock /run/${port} >/dev/null 2>&1 &
      until [ -S /run/${port}/ctl ]; do sleep 0.05; done
      echo ready
      cat <&3 | wirefilter -v /run/${port}:tap://${port}-b -d ${ms} >/dev/null 2>&1`
    const [command, ...args] = this.#host.enter
    const child = spawn(command, [...args, 'sh', '-c', script], { stdio: ['pipe', 'pipe', 'inherit'] })
    this.#pipes.push(child.stdin)
    await once(child.stdout, 'data')
  }
}
