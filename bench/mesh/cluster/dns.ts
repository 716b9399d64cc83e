import { createSocket } from 'node:dgram'

/** Answers with the IPv4 addresses that `find` gives for a name, and with NXDOMAIN if there are none. */
export function serveDns(address: string, find: (name: string) => string[]): void {
  const socket = createSocket('udp4').on('message', (query, from) => {
    const labels: string[] = []
    let at = 12
    for (; query[at] > 0; at += query[at] + 1) labels.push(query.toString('latin1', at + 1, at + 1 + query[at]))
    const found = find(labels.join('.').toLowerCase())
    const answers = query.readUInt16BE(at + 1) === 1 ? found : []
    const header = [query[0], query[1], 0x85, found.length > 0 ? 0x80 : 0x83, 0, 1, 0, answers.length, 0, 0, 0, 0]
    // The question's name, type A, class IN, 5 seconds to live, and 4 bytes.
    const records = answers.flatMap((ip) => [0xc0, 12, 0, 1, 0, 1, 0, 0, 0, 5, 0, 4, ...ip.split('.').map(Number)])
    socket.send(Buffer.from([...header, ...query.subarray(12, at + 5), ...records]), from.port, from.address)
  })
  socket.bind(53, address)
}
