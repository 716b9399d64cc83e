// Pairs of network namespaces, joined by a wire whose rate tbf limits. They have no route to anything else.
import { execFileSync } from 'node:child_process'
import { Agent } from './agent.js'

/** Bits a second. */
export const RATES = { '1gbit': 1e9, '100mbit': 1e8, '1gbit-100ms': 1e9 }
export type Link = 'loopback' | keyof typeof RATES
export const LINKS: Link[] = ['loopback', '1gbit', '100mbit', '1gbit-100ms']

export interface Host {
  ip: string
  /** Put before a command, runs it there. */
  prefix: string[]
}

/** Where a publisher and its follower run. */
export interface Place {
  hosts: [Host, Host]
  /** Sets the rate, or lifts it. */
  shape(link?: Link): void
  /** Bytes that have left the publisher's interface, where that is known. */
  sent(): number | undefined
}

const run = (line: string): string => {
  const [command, ...rest] = line.split(' ')
  return execFileSync(command, rest, { encoding: 'utf8', stdio: 'pipe' })
}

const LOCAL = { ip: '127.0.0.1', prefix: [] }
const LOOPBACK: Place = { hosts: [LOCAL, LOCAL], shape: () => {}, sent: () => undefined }

/** `join` gives each of the two namespaces a device named `wire`. They go when the process exits. */
async function makePlace(label: string, join: (names: string[]) => unknown): Promise<Place> {
  const names = ['a', 'b'].map((side) => `weightsync-bench-${process.pid}-${label}-${side}`)
  for (const name of names) {
    run(`ip netns add ${name}`)
    process.on('exit', () => run(`ip netns delete ${name}`))
  }
  await join(names)
  const [first, second] = names.map((name, index) => {
    const ip = `192.168.77.${index + 1}`
    run(`ip -n ${name} address add ${ip}/24 dev wire`)
    for (const device of ['lo', 'wire']) run(`ip -n ${name} link set ${device} up`)
    return { ip, prefix: ['ip', 'netns', 'exec', name] }
  })
  const shape = (link?: Link): void => {
    const rate = link && link !== 'loopback' ? RATES[link] : undefined
    // The bucket holds one 64 KiB segment on the slow link, and 2 ms of the fast one.
    const discipline = rate ? `tbf rate ${rate} burst ${rate < 1e9 ? 72 : 256}kb latency 50ms` : 'pfifo'
    for (const name of names) run(`tc -n ${name} qdisc replace dev wire root ${discipline}`)
  }
  const sent = (): number => JSON.parse(run(`ip -n ${names[0]} -s -j link show wire`))[0].stats64.tx.bytes
  return { hosts: [first, second], shape, sent }
}

async function joinWithDelay(names: string[], python: string): Promise<void> {
  await new Agent(['ip', 'netns', 'exec', names[0], python, 'bench/speed/delay_line.py', '50']).next()
  run(`ip -n ${names[0]} link set far netns ${names[1]} name wire`)
  run(`ip -n ${names[0]} link set near name wire`)
  // Linux's usual send buffer of 4 MiB would hold every system to a third of this link.
  for (const name of names) {
    for (const buffer of ['wmem', 'rmem'])
      execFileSync('ip', ['netns', 'exec', name, 'sysctl', '-w', `net.ipv4.tcp_${buffer}=4096 131072 33554432`])
  }
}

const made: Partial<Record<'near' | 'far', Promise<Place>>> = {}

/** All but loopback need root and iproute2. */
export async function placeOf(link: Link, python: string): Promise<Place> {
  if (link === 'loopback') return LOOPBACK
  const label = link === '1gbit-100ms' ? 'far' : 'near'
  made[label] ??= makePlace(label, (names) =>
    label === 'far'
      ? joinWithDelay(names, python)
      : run(`ip link add wire netns ${names[0]} type veth peer name wire netns ${names[1]}`),
  )
  return made[label].catch((error: Error) => {
    throw new Error(`This link needs root and iproute2. ${error.message}`)
  })
}
