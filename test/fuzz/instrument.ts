// Puts a counter on each branch of compiled code. V8's own coverage is too slow to be read after every input.
import { readdirSync, readFileSync, writeFileSync } from 'node:fs'
import { join } from 'node:path'
import { parseAst } from 'vitest/node'

const STATEMENTS = { IfStatement: ['consequent', 'alternate'], ForStatement: ['body'], ForOfStatement: ['body'] }
const EXPRESSIONS = { ConditionalExpression: ['consequent', 'alternate'], LogicalExpression: ['right'] }

/** Adds the place of each counter to `branches`. Lines keep their numbers. */
function instrument(code: string, file: string, branches: string[]): string {
  const insertions: [at: number, text: string][] = []
  const counter = (at: number) => `__hits[${branches.push(`${file}:${code.slice(0, at).split('\n').length}`) - 1}]++`
  const visit = (node, parent?, key?: string): void => {
    if (Array.isArray(node)) for (const child of node) visit(child, parent, key)
    if (typeof node?.type !== 'string') return
    let close = ''
    if (node.type === 'BlockStatement') insertions.push([node.start + 1, `${counter(node.start)};`])
    else if (STATEMENTS[parent?.type]?.includes(key)) {
      insertions.push([node.start, `{${counter(node.start)};`])
      close = '}'
    } else if (EXPRESSIONS[parent?.type]?.includes(key) || (parent?.expression === true && key === 'body')) {
      insertions.push([node.start, `(${counter(node.start)},`])
      close = ')'
    } else if (parent?.type === 'SwitchCase' && parent.consequent[0] === node) {
      insertions.push([node.start, `${counter(node.start)};`])
    }
    for (const [name, child] of Object.entries(node)) visit(child, node, name)
    if (close) insertions.push([node.end, close])
  }
  visit(parseAst(code))
  insertions.sort(([a], [b]) => a - b)
  return insertions.reduceRight((text, [at, added]) => text.slice(0, at) + added + text.slice(at), code)
}

/** Rewrites the files that match, to count into the global `__hits`. Returns the file and line of each counter. */
export function instrumentFolder(folder: string, covers: RegExp): string[] {
  const branches: string[] = []
  for (const name of readdirSync(folder, { recursive: true, encoding: 'utf8' }).sort()) {
    const [file, path] = [name.replaceAll('\\', '/'), join(folder, name)]
    if (!file.endsWith('.js') || file.startsWith('test/fuzz/') || !covers.test(file)) continue
    writeFileSync(path, instrument(readFileSync(path, 'utf8'), file, branches))
  }
  return branches
}
