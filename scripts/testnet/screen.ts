import { toJson } from '../../src/daemon/json.js'
import { printable } from '../../src/errors.js'

/** Lines that stay and, on a terminal, a panel below them that is redrawn in place. With `json`, only events. */
export class Screen {
  readonly #live: boolean
  readonly #json: boolean
  #panel: string[] = []
  #drawn = 0
  #settled = false

  constructor(json: boolean) {
    this.#json = json
    this.#live = !json && Boolean(process.stdout.isTTY) && process.env.TERM !== 'dumb'
  }

  say(event: string, fields: object, ...lines: string[]): void {
    this.#write(this.#json ? [toJson({ event, ...fields })] : lines)
  }

  /** For what the panel shows anyway. */
  tick(event: string, fields: object, line: string): void {
    if (!this.#live) this.say(event, fields, line)
  }

  show(panel: string[]): void {
    if (this.#settled) return
    this.#panel = panel
    if (this.#live) this.#write([])
  }

  /** Turns the panel into lines that stay. No panel is shown after that. */
  settle(): void {
    const lines = this.#panel
    this.#panel = []
    this.#settled = true
    if (!this.#json) this.#write(lines)
  }

  #write(lines: string[]): void {
    const erase = this.#drawn > 0 ? `\r\x1b[${this.#drawn}A\x1b[J` : ''
    // A panel that wraps or scrolls could not be erased.
    const { columns, rows } = process.stdout
    const panel = this.#live
      ? this.#panel.slice(0, (rows || 24) - 1).map((line) => line.slice(0, (columns || 80) - 1))
      : []
    this.#drawn = panel.length
    process.stdout.write(erase + [...lines, ...panel].map((line) => `${printable(line)}\n`).join(''))
  }
}
