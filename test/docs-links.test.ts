import { existsSync, readdirSync, readFileSync } from 'node:fs'
import { dirname, join } from 'node:path'
import { fileURLToPath } from 'node:url'
import { expect, test } from 'vitest'

const root = fileURLToPath(new URL('..', import.meta.url))
const pagesIn = (folder) =>
  readdirSync(join(root, folder), { recursive: true, encoding: 'utf8' })
    .filter((name) => name.endsWith('.md'))
    .map((name) => join(folder, name))
const manual = pagesIn('docs')

const proseOf = (page) => readFileSync(join(root, page), 'utf8').replace(/^```.*?^```/gms, '')

/** As GitHub makes them: a heading that comes again gets a number. */
function anchorsOf(page) {
  const slugs = [...proseOf(page).matchAll(/^#+ (.*)/gm)].map(([, heading]) =>
    heading
      .toLowerCase()
      .replace(/[^\p{L}\p{N} _-]/gu, '')
      .replaceAll(' ', '-'),
  )
  return slugs.map((slug, at) => {
    const before = slugs.slice(0, at).filter((other) => other === slug).length
    return before ? `${slug}-${before}` : slug
  })
}

function linksOf(page) {
  const prose = proseOf(page).replace(/`[^`\n]*`/g, '')
  return [...prose.matchAll(/\]\((?![a-z]+:)([^)#]*)(?:#([^)]*))?\)/g)].map(([, path, anchor]) => ({
    target: path ? join(dirname(page), path) : page,
    anchor,
  }))
}

const others = ['README.md', 'CHANGELOG.md', 'bench/README.md', 'clients/python/README.md', ...pagesIn('examples')]

test.each([...others, ...manual])('every link and anchor in %s resolves', (page) => {
  const broken = linksOf(page).filter(
    ({ target, anchor }) => !existsSync(join(root, target)) || (anchor && !anchorsOf(target).includes(anchor)),
  )
  expect(broken).toEqual([])
})

test('the README links to every page of the manual', () => {
  const linked = linksOf('README.md').map(({ target }) => target)
  expect(manual.filter((page) => !linked.includes(page))).toEqual([])
})
