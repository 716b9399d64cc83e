// Markup comes only from the `html` tag, and whatever else is put into it stays text.
import { printable } from '../../../errors.js'

class Html {
  readonly #markup: string

  constructor(markup: string) {
    this.#markup = markup
  }

  toString(): string {
    return this.#markup
  }
}

export type { Html }

/** `false`, `null` and `undefined` show nothing. */
export type Content = Html | string | number | bigint | false | null | undefined | Content[]

function markupOf(content: Content): string {
  if (content instanceof Html) return content.toString()
  if (Array.isArray(content)) return content.map(markupOf).join('')
  if (content === false || content === null || content === undefined) return ''
  return printable(String(content)).replace(/[&<>"']/g, (character) => `&#${character.charCodeAt(0)};`)
}

/** Safe for elements' content and for quoted attributes. In a URL, it is safe only after the `?`. */
export function html(parts: TemplateStringsArray, ...contents: Content[]): Html {
  return new Html(parts.map((part, at) => part + markupOf(contents[at])).join(''))
}
