// The page's script. TypeScript's DOM library would apply to the whole package, so the little that it uses is declared here.

interface PageNode {
  readonly nodeName: string
  readonly childNodes: Iterable<PageNode>
  readonly attributes?: Iterable<{ name: string; value: string }>
  nodeValue: string | null
  hidden: boolean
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
  readonly hidden: boolean
  readonly URL: string
  querySelector(selector: string): PageNode
}

declare const document: Page
declare const DOMParser: new () => { parseFromString(text: string, type: 'text/html'): Page }

/** The browser runs this function's source, so it must use nothing else of this module. */
async function keepCurrent(): Promise<void> {
  /** Touches only what differs, so that the focus, a selection, what is unfolded and the scroll position survive. */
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

  async function refresh(): Promise<boolean> {
    const response = await fetch(document.URL, { signal: AbortSignal.timeout(10_000) })
    if (!response.ok) return false
    const fresh = new DOMParser().parseFromString(await response.text(), 'text/html')
    patch(document.querySelector('main'), fresh.querySelector('main'))
    document.title = fresh.title
    return true
  }

  for (;;) {
    await new Promise((resolve) => setTimeout(resolve, 1000))
    if (!document.hidden) document.querySelector('#lost').hidden = await refresh().catch(() => false)
  }
}

export const SCRIPT = `(${keepCurrent})()\n`
