// The page's script. TypeScript's DOM library would apply to the whole package, so the little that it uses is declared here.

interface PageNode {
  readonly nodeName: string
  readonly childNodes: Iterable<PageNode>
  readonly attributes?: Iterable<{ name: string; value: string }>
  nodeValue: string | null
  hidden: boolean
  open: boolean
  textContent: string
  className: string
  closest(selector: string): PageNode | null
  getAttribute(name: string): string | null
  focus(options: { preventScroll: boolean }): void
  blur(): void
  isEqualNode(other: PageNode): boolean
  hasAttribute(name: string): boolean
  setAttribute(name: string, value: string): void
  removeAttribute(name: string): void
  append(...nodes: PageNode[]): void
  replaceWith(node: PageNode): void
  remove(): void
}

interface Page {
  title: string
  readonly activeElement: PageNode
  readonly URL: string
  querySelector(selector: string): PageNode
  querySelectorAll(selector: string): Iterable<PageNode>
}

declare const document: Page
declare const DOMParser: new () => { parseFromString(text: string, type: 'text/html'): Page }

/** The browser runs this function's source, so it must use nothing else of this module. */
async function keepCurrent(): Promise<void> {
  /** Touches only what differs, so that a selection and the scroll position survive. */
  function patch(old: PageNode, fresh: PageNode): void {
    if (old.isEqualNode(fresh)) return
    if (old.nodeName !== fresh.nodeName) {
      old.replaceWith(fresh)
      return
    }
    old.nodeValue = fresh.nodeValue
    for (const { name } of [...(old.attributes ?? [])])
      if (name !== 'open' && !fresh.hasAttribute(name)) old.removeAttribute(name)
    for (const { name, value } of fresh.attributes ?? []) old.setAttribute(name, value)
    const wanted = [...fresh.childNodes]
    const present = [...old.childNodes]
    for (const [at, child] of present.entries()) {
      if (at < wanted.length) patch(child, wanted[at])
      else child.remove()
    }
    if (wanted.length > present.length) old.append(...wanted.slice(present.length))
  }

  /** What a link or a fold is, wherever it has come to stand. */
  function keyOf(node: PageNode): string {
    const what = node.getAttribute('href') ?? node.closest('details')?.getAttribute('data-key')
    return `${node.closest('[id]')?.getAttribute('id')} ${what}`
  }

  /** The focus and what is unfolded stay with their subjects, and not with their places. */
  function update(fresh: Page): void {
    const all = (selector: string): PageNode[] => [...document.querySelectorAll(selector)]
    const unfolded = all('details[open]').map(keyOf)
    const focused = all('main :focus').map(keyOf)[0]
    patch(document.querySelector('main'), fresh.querySelector('main'))
    for (const fold of all('details')) fold.open = unfolded.includes(keyOf(fold))
    if (!focused || keyOf(document.activeElement) === focused) return
    document.activeElement.blur()
    all('a, summary')
      .find((each) => keyOf(each) === focused)
      ?.focus({ preventScroll: true })
  }

  async function refresh(): Promise<boolean> {
    const response = await fetch(document.URL, { signal: AbortSignal.timeout(5000) })
    if (!response.ok) return false
    const fresh = new DOMParser().parseFromString(await response.text(), 'text/html')
    update(fresh)
    document.title = fresh.title
    return true
  }

  for (;;) {
    await new Promise((resolve) => setTimeout(resolve, 1000))
    // A tab that is hidden goes on too, since its title is still read.
    const answers = await refresh().catch(() => false)
    document.querySelector('#lost').hidden = answers
    if (answers) continue
    document.title = document.title.replace(/: [^:]*$/, ': not answering')
    Object.assign(document.querySelector('#node .pill'), { className: 'pill bad', textContent: 'not answering' })
  }
}

export const SCRIPT = `(${keepCurrent})()\n`
