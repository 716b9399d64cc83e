import { EventEmitter, once } from 'node:events'
import { type AddressInfo, connect, createServer, type Server, type Socket } from 'node:net'
import { setTimeout as sleep } from 'node:timers/promises'

const HOST = '127.0.0.1'
const SLICE_MS = 50

/** `reset` breaks connections and refuses new ones. `silence` holds every byte back. A number is bytes a second. */
export type Impairment = 'reset' | 'silence' | number

/** The links among nodes, which are numbered from 0: a TCP proxy in front of each, which knows who is calling. */
export class Links {
  /** Bytes passed on. */
  carried = 0
  readonly #targets = new Map<number, number>()
  readonly #impaired = new Set<{ side: number[]; other: number[]; how: Impairment }>()
  readonly #changes = new EventEmitter().setMaxListeners(0)
  readonly #servers: Server[] = []
  readonly #sockets = new Set<Socket>()

  /** Returns the port for the node to announce. */
  async open(node: number): Promise<number> {
    const server = createServer({ noDelay: true }, (caller) => {
      this.#track(caller).once('readable', () => {
        const id: Buffer | null = caller.read(1)
        if (id) this.#join(caller, id[0], node)
        else caller.destroy()
      })
    })
    this.#servers.push(server)
    await once(server.listen(0, HOST), 'listening')
    return (server.address() as AddressInfo).port
  }

  /** Where the node really listens. Give no port before it dies, so that nothing reaches the port's next user. */
  route(node: number, port?: number): void {
    if (port === undefined) this.#targets.delete(node)
    else this.#targets.set(node, port)
  }

  /** Acts on every link from `side` to `other`, both ways, until the returned function is called. */
  impair(side: number[], other: number[], how: Impairment): () => void {
    const entry = { side, other, how }
    this.#impaired.add(entry)
    this.#changes.emit('change')
    return () => {
      this.#impaired.delete(entry)
      this.#changes.emit('change')
    }
  }

  close(): void {
    for (const server of this.#servers) server.close()
    for (const socket of this.#sockets) socket.destroy()
    this.#impaired.clear()
    this.#changes.emit('change')
  }

  #between(a: number, b: number): Impairment[] {
    return [...this.#impaired].flatMap(({ side, other, how }) =>
      (side.includes(a) && other.includes(b)) || (side.includes(b) && other.includes(a)) ? how : [],
    )
  }

  #track(socket: Socket): Socket {
    this.#sockets.add(socket)
    return socket.on('error', () => {}).on('close', () => this.#sockets.delete(socket))
  }

  #join(caller: Socket, from: number, to: number): void {
    const port = this.#targets.get(to)
    const impairments = (): Impairment[] => this.#between(from, to)
    if (port === undefined || impairments().includes('reset')) {
      caller.destroy()
      return
    }
    const callee = this.#track(connect({ host: HOST, port, noDelay: true }))
    const hangUp = (): void => {
      this.#changes.off('change', review)
      caller.destroy()
      callee.destroy()
    }
    const review = (): void => {
      if (impairments().includes('reset')) hangUp()
    }
    this.#changes.on('change', review)
    this.#carry(caller, callee, impairments).then(hangUp, hangUp)
    this.#carry(callee, caller, impairments).then(hangUp, hangUp)
  }

  async #carry(source: Socket, sink: Socket, impairments: () => Impairment[]): Promise<void> {
    for await (const chunk of source as AsyncIterable<Buffer>) {
      for (let rest = chunk; rest.length > 0; ) {
        while (impairments().includes('silence')) await once(this.#changes, 'change')
        const rate = Math.min(...impairments().filter((how) => typeof how === 'number'))
        const slice = rest.subarray(0, Math.min(rest.length, Math.ceil((rate * SLICE_MS) / 1000)))
        if (rate < Infinity) await sleep((1000 * slice.length) / rate)
        await new Promise<void>((resolve, reject) => sink.write(slice, (error) => (error ? reject(error) : resolve())))
        this.carried += slice.length
        rest = rest.subarray(slice.length)
      }
    }
  }
}
