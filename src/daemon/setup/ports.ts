// Chooses the node's port, so that a restart finds it where its peers last saw it.
import { type AddressInfo, createServer } from 'node:net'
import { hasCode, WeightSyncError } from '../../errors.js'

export const DEFAULT_PORT = 7447
const ANY_PORT = /\/tcp\/0$/
const ATTEMPTS = 4

/** The port that a listener on this host got, if it got one. */
function probe(address: string, port: number): Promise<number | undefined> {
  const [, family, host] = address.split('/')
  return new Promise((resolve) => {
    const server = createServer().on('error', () => resolve(undefined))
    server.listen({ host, port, ipv6Only: family === 'ip6' }, () => {
      const got = (server.address() as AddressInfo).port
      server.close(() => resolve(got))
    })
  })
}

async function freePort(addresses: string[], wanted: number): Promise<number | undefined> {
  let port: number | undefined = wanted
  for (const address of addresses) if (port !== undefined) port = await probe(address, port)
  return port
}

async function allInterfaces(): Promise<string[]> {
  return ['/ip4/0.0.0.0/tcp/0', ...((await probe('/ip6/::1', 0)) ? ['/ip6/::/tcp/0'] : [])]
}

/**
 * Calls `start` with the addresses to listen on. Addresses with port 0, and the default ones, share one port: the
 * remembered one if it is free. The default ones never leave a remembered port, because a firewall may depend on it.
 */
export async function startListening<T>(
  { listen, port: remembered }: { listen?: string[]; port?: number },
  start: (addresses: string[]) => Promise<T>,
): Promise<{ started: T; port?: number; taken?: number }> {
  const addresses = listen ?? (await allInterfaces())
  const open = addresses.filter((address) => ANY_PORT.test(address))
  if (open.length === 0) return { started: await start(addresses) }
  const on = (port: number): string[] => addresses.map((address) => address.replace(ANY_PORT, `/tcp/${port}`))

  if (!listen && remembered) {
    try {
      return { started: await start(on(remembered)), port: remembered }
    } catch (cause) {
      if (!hasCode(cause, 'cannot_listen')) throw cause
      const remedy = 'Stop what is using it, or move with --listen or --forget port.'
      throw new WeightSyncError('cannot_listen', `This node's port, ${remembered}, is not free. ${remedy}`, { cause })
    }
  }

  const wanted = remembered || (listen ? 0 : DEFAULT_PORT)
  for (let attempt = 1; ; attempt++) {
    // With no port at all, the node itself says what is wrong with the addresses.
    const port = (await freePort(open, attempt === 1 ? wanted : 0)) ?? (await freePort(open, 0)) ?? 0
    try {
      return { started: await start(on(port)), port, taken: wanted !== 0 && port !== wanted ? wanted : undefined }
    } catch (error) {
      // Another process may have taken the port since the probe.
      if (!hasCode(error, 'cannot_listen') || port === 0 || attempt === ATTEMPTS) throw error
    }
  }
}
