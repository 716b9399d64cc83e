// Loaded into each daemon with --import, as `caller-id.js?node=N`. On loopback every caller looks the same, so each
// TCP connection that the daemon opens begins with the byte N, which the proxy takes off again.
import net from 'node:net'

const node = Number(new URL(import.meta.url).searchParams.get('node'))
const connect = net.connect as (...args: unknown[]) => net.Socket

net.connect = (...args: unknown[]): net.Socket => {
  const socket = connect(...args)
  if ((args[0] as net.TcpNetConnectOpts).port !== undefined) socket.write(Uint8Array.of(node))
  return socket
}
