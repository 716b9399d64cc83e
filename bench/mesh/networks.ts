// Daemons on awkward networks, each made of namespaces. The scenarios run side by side. It needs root.
// Usage: node dist/bench/mesh/networks.js [SCENARIO...]
import assert from 'node:assert/strict'
import { join } from 'node:path'
import { setTimeout as delay } from 'node:timers/promises'
import type { Published } from '../../src/index.js'
import { check, digestOf, MIB, nudge, randomModel, scratchDir, secondsSince, show, until } from './common.js'
import { allHold, converged, Daemon } from './daemon.js'
import { type Host, Lan, makeHost } from './namespaces.js'

const dir = scratchDir()
const JOIN_TIMEOUT = ['--join-timeout', '3m']

/** What one scenario has made, and measured. */
class Site {
  readonly figures: Record<string, number> = {}
  readonly daemons: Daemon[] = []
  readonly #name: string
  readonly #made: { remove(): void }[] = []

  constructor(name: string) {
    this.#name = name
  }

  async hosts(count: number): Promise<Host[]> {
    const hosts = await Promise.all(Array.from({ length: count }, makeHost))
    this.#made.push(...hosts)
    return hosts
  }

  /** The hosts get the addresses `prefix`1, `prefix`2 and so on. */
  async lan(hosts: Host[], prefix: string, { name = 'eth0', delayMs = 0 } = {}): Promise<Lan> {
    const lan = await Lan.make(name)
    this.#made.push(lan)
    const length = prefix.includes(':') ? 64 : 24
    for (const [index, host] of hosts.entries()) await lan.plug(host, `${prefix}${index + 1}/${length}`, { delayMs })
    return lan
  }

  run(host: Host, ...flags: string[]): Promise<Daemon> {
    const daemon = new Daemon(join(dir, `${this.#name}-${this.daemons.length}`), host.enter)
    this.daemons.push(daemon)
    return daemon.start(...flags)
  }

  async join(host: Host, owner: Daemon, role = 'reader', ...flags: string[]): Promise<Daemon> {
    return this.run(host, '--join', await owner.invite(role), ...JOIN_TIMEOUT, ...flags)
  }

  async time<T>(name: string, work: () => Promise<T>): Promise<T> {
    const start = performance.now()
    const result = await work()
    this.figures[name] = secondsSince(start)
    return result
  }

  /** Publishes, and waits until each of the other daemons has acked. */
  publish(name: string, writer: Daemon, tensors: Parameters<Daemon['publish']>[0]): Promise<Published> {
    return this.time(name, () => writer.publish(tensors, { waitFor: this.daemons.length - 1 }))
  }

  async remove(): Promise<void> {
    await Promise.all(this.daemons.map((daemon) => daemon.stop()))
    for (const made of this.#made) made.remove()
  }
}

const linksOf = async (daemon: Daemon): Promise<number> =>
  (await daemon.status()).peers.filter(({ connected }) => connected).length

const scenarios: Record<string, (site: Site) => Promise<void>> = {
  /** Each host reaches only the next. The ends write, and the middle follows another model. */
  async line(site) {
    const hosts = await site.hosts(5)
    for (let at = 0; at < 4; at++) await site.lan(hosts.slice(at, at + 2), `10.7.${at}.`, { name: `eth${at}` })
    const owner = await site.run(hosts[0])
    for (const host of hosts.slice(1)) {
      await site.join(host, owner, host === hosts[4] ? 'writer' : 'reader')
      const others = site.daemons.length - 1
      await until('the owner hears of it', 60, async () => (await owner.status()).peers.length === others)
    }
    const [, , middle, , far] = site.daemons
    const tensors = randomModel(8 * MIB)
    await site.publish('snapshot', owner, tensors)
    await site.publish('deltaFromFarEnd', far, nudge(tensors))
    assert.deepEqual(await Promise.all(site.daemons.map(linksOf)), [1, 2, 2, 2, 1])
    assert(await allHold(site.daemons, tensors))

    await middle.stop()
    await middle.start('--model', 'another')
    const followers = site.daemons.filter((daemon) => daemon !== middle)
    const version = await owner.publish(nudge(tensors))
    await site.time('pastNonFollower', () => converged(followers, version, 120))
    assert(await allHold(followers, tensors))
  },

  /** Two hosts, each behind a NAT of its own that lets nothing in. One writes. */
  async nat(site) {
    const [open, ...rest] = await site.hosts(5)
    const [routers, hidden] = [rest.slice(0, 2), rest.slice(2)]
    await site.lan([open, ...routers], '10.7.0.')
    for (const [index, router] of routers.entries()) {
      await site.lan([router, hidden[index]], `10.8.${index}.`, { name: 'inside' })
      await hidden[index].sh(`ip route add default via 10.8.${index}.1`)
      await router.sh(`echo 1 > /proc/sys/net/ipv4/ip_forward
        nft 'table ip nat {
          chain out { type nat hook postrouting priority 100; oifname eth0 masquerade; }
          chain in { type filter hook forward priority 0; iifname eth0 ct state new drop; }
        }'`)
    }
    const owner = await site.run(open)
    const writer = await site.join(hidden[0], owner, 'writer')
    await site.join(hidden[1], owner)
    const tensors = randomModel(8 * MIB)
    await site.publish('snapshotFromBehindNat', writer, tensors)
    await site.publish('deltaFromOutside', owner, nudge(tensors))
    await owner.stop('SIGKILL')
    await owner.start()
    await site.publish('deltaAfterRelayRestart', writer, nudge(tensors))
    assert.deepEqual(await Promise.all(site.daemons.map(linksOf)), [2, 1, 1])
    assert(await allHold(site.daemons, tensors))
  },

  /** A writer and a reader on each side, for 60 s. The longer branch wins. */
  async partition(site) {
    const hosts = await site.hosts(4)
    const lan = await site.lan(hosts, '10.7.0.')
    const owner = await site.run(hosts[0])
    const left = [owner, await site.join(hosts[1], owner)]
    const right = [await site.join(hosts[2], owner, 'writer'), await site.join(hosts[3], owner)]
    const losing = randomModel(MIB)
    await site.publish('snapshot', owner, losing)
    const winning = structuredClone(losing)

    await lan.partition(hosts.slice(0, 2))
    const healing = delay(60_000)
    const lost = await owner.publish(nudge(losing))
    await right[0].publish(nudge(winning))
    const won = await right[0].publish(nudge(winning))
    await healing
    await converged(left, lost, 0)
    await converged(right, won, 0)
    await lan.heal()
    await site.time('afterHealing', () => converged(site.daemons, won, 120))
    assert(await allHold(site.daemons, winning))
    assert(owner.events.some(({ event }) => event === 'superseded'))
    assert.equal(await owner.digest(lost.id), digestOf(losing))
  },

  /** Each packet takes 100 ms from host to host, and one in ten is lost. */
  async lossy(site) {
    const hosts = await site.hosts(3)
    const lan = await site.lan(hosts, '10.7.0.', { delayMs: 50 })
    await lan.lose(10)
    const pings = await hosts[0].sh('ping -q -c 200 -i 0.02 10.7.0.2')
    site.figures.pingLossPercent = Number(/([\d.]+)% packet loss/.exec(pings)?.[1])
    site.figures.pingLeastMs = Number(/= ([\d.]+)\//.exec(pings)?.[1])
    assert(site.figures.pingLossPercent > 8 && site.figures.pingLeastMs > 190, pings)
    const owner = await site.run(hosts[0])
    await site.time('joining', () => Promise.all(hosts.slice(1).map((host) => site.join(host, owner))))
    const tensors = randomModel(2 * MIB)
    await site.publish('snapshot', owner, tensors)
    for (const step of [1, 2, 3]) await site.publish(`delta${step}`, owner, nudge(tensors))
    assert(await allHold(site.daemons, tensors))
  },

  /** Both hosts get new addresses while they are stopped, so neither can dial what it remembers. */
  async mdns(site) {
    const hosts = await site.hosts(2)
    await site.lan(hosts, '10.7.0.')
    const route = 'ip route add 224.0.0.0/4 dev eth0'
    for (const host of hosts) await host.sh(route)
    const owner = await site.run(hosts[0])
    await site.join(hosts[1], owner)
    const tensors = randomModel(MIB)
    await site.publish('snapshot', owner, tensors)
    for (const [index, daemon] of site.daemons.entries()) {
      await daemon.stop()
      await hosts[index].sh(`ip -4 address flush dev eth0; ip address add 10.7.0.${101 + index}/24 dev eth0; ${route}`)
    }
    for (const daemon of site.daemons) await daemon.start()
    const version = await owner.publish(nudge(tensors))
    await assert.rejects(converged(site.daemons, version, 10), 'They met without mDNS.')
    for (const daemon of site.daemons) await daemon.stop()
    for (const daemon of site.daemons) await daemon.start('--mdns')
    await site.time('found', () => converged(site.daemons, version, 120))
    assert(await allHold(site.daemons, tensors))
  },

  /** The owner has eight more addresses, as on a cluster's fabric, to which packets from the other host vanish. */
  async multihomed(site) {
    const hosts = await site.hosts(2)
    for (let rail = 0; rail < 8; rail++) await site.lan([hosts[0]], `10.1.${rail}.`, { name: `rail${rail}` })
    await site.lan(hosts, '10.7.0.')
    await hosts[1].sh(`ip route add 10.1.0.0/16 via 10.7.0.254
      ip neighbour add 10.7.0.254 lladdr 02:00:00:00:00:01 dev eth0`)
    const owner = await site.run(hosts[0])
    await site.time('joining', () => site.join(hosts[1], owner, 'reader', '--join-timeout', '30s'))
    const tensors = randomModel(MIB)
    await site.publish('snapshot', owner, tensors)
    assert(await allHold(site.daemons, tensors))
  },

  /** No IPv4 between them. */
  async ipv6(site) {
    const hosts = await site.hosts(2)
    await site.lan(hosts, 'fd00:7::')
    const owner = await site.run(hosts[0])
    await site.join(hosts[1], owner)
    const tensors = randomModel(MIB)
    await site.publish('snapshot', owner, tensors)
    assert(await allHold(site.daemons, tensors))
  },

  /** The owner announces only a name, and later moves to where the name then points. */
  async dns(site) {
    const hosts = await site.hosts(2)
    await site.lan(hosts, '10.7.0.')
    await hosts[1].sh(`echo '10.7.0.1 trainer.test' > /etc/hosts`)
    const owner = await site.run(hosts[0], '--announce', 'trainer.test:7447')
    assert((await owner.status()).addresses.every((address) => address.includes('/trainer.test/')))
    await site.join(hosts[1], owner, 'reader', '--no-listen')
    const tensors = randomModel(MIB)
    await site.publish('snapshot', owner, tensors)
    await owner.stop()
    await hosts[0].sh('ip -4 address flush dev eth0; ip address add 10.7.0.101/24 dev eth0')
    await hosts[1].sh(`echo '10.7.0.101 trainer.test' > /etc/hosts`)
    await owner.start()
    await site.publish('deltaAfterMoving', owner, nudge(tensors))
    assert(await allHold(site.daemons, tensors))
  },
}

async function play(name: string): Promise<void> {
  const site = new Site(name)
  const failure = await scenarios[name](site).catch((error: Error) => error)
  show({ scenario: name, ...site.figures, problems: [...new Set(site.daemons.flatMap(({ problems }) => problems))] })
  check(`${name}: ${failure?.message ?? 'all hold the same bits'}`, !failure)
  if (failure) for (const { dir, events } of site.daemons) console.error(dir, JSON.stringify(events.slice(-10)))
  await site.remove()
}

await Promise.all((process.argv.length > 2 ? process.argv.slice(2) : Object.keys(scenarios)).map(play))
