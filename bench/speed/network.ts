// Two network namespaces, joined by a veth pair whose rate tbf limits. They have no route to anything else.
import { execFileSync } from 'node:child_process'

/** Bits a second. */
export const RATES = { '1gbit': 1e9, '100mbit': 1e8 }
export type Link = 'loopback' | keyof typeof RATES
export const LINKS: Link[] = ['loopback', '1gbit', '100mbit']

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

function loopbackOf(prefix: string[]): Place {
  const host = { ip: '127.0.0.1', prefix }
  return { hosts: [host, host], shape: () => {}, sent: () => undefined }
}

export const PLAIN_LOOPBACK = loopbackOf([])

/** Needs Linux and root. The namespaces go when the process exits. */
export function makeNetwork(): { loopback: Place; wire: Place } {
  const names = ['a', 'b'].map((side) => `weightsync-bench-${process.pid}-${side}`)
  for (const name of names) {
    run(`ip netns add ${name}`)
    process.on('exit', () => run(`ip netns delete ${name}`))
  }
  run(`ip link add wire netns ${names[0]} type veth peer name wire netns ${names[1]}`)
  const [first, second] = names.map((name, index) => {
    const ip = `192.168.77.${index + 1}`
    run(`ip -n ${name} address add ${ip}/24 dev wire`)
    for (const device of ['lo', 'wire']) run(`ip -n ${name} link set ${device} up`)
    return { ip, prefix: ['ip', 'netns', 'exec', name] }
  })
  const shape = (link?: Link): void => {
    // The bucket holds one 64 KiB segment on the slow link, and 2 ms of the fast one.
    const limit = link === '1gbit' ? 'burst 256kb' : 'burst 72kb'
    const discipline = link ? `tbf rate ${link} ${limit} latency 50ms` : 'pfifo'
    for (const name of names) run(`tc -n ${name} qdisc replace dev wire root ${discipline}`)
  }
  const sent = (): number => JSON.parse(run(`ip -n ${names[0]} -s -j link show wire`))[0].stats64.tx.bytes
  return { loopback: loopbackOf(first.prefix), wire: { hosts: [first, second], shape, sent } }
}
