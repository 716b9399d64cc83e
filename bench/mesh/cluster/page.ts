import { spawn } from 'node:child_process'
import { once } from 'node:events'
import { readFileSync } from 'node:fs'
import { text } from 'node:stream/consumers'

const page = readFileSync('docs/guides/cluster.md', 'utf8')

/** The blocks of shell under a heading of docs/guides/cluster.md. */
export function blocksOf(heading: string): string[] {
  const section = page.split(/^#{2,3} /m).find((part) => part.startsWith(`${heading}\n`))
  if (!section) throw new Error(`docs/guides/cluster.md has no heading "${heading}".`)
  return [...section.matchAll(/^```sh\n(.*?)^```/gms)].map(([, script]) => script)
}

/** Shows the script and its output, and returns that. */
export async function run(script: string, cwd: string, enter: string[] = []): Promise<string> {
  console.log(script.trim().replace(/^/gm, '$ '))
  const [program, ...args] = [...enter, 'bash', '-eo', 'pipefail', '-c', `cd ${cwd}\n${script}`]
  const child = spawn(program, args, { stdio: ['ignore', 'pipe', 'inherit'] })
  const [output, [code]] = await Promise.all([text(child.stdout), once(child, 'exit')])
  process.stdout.write(output)
  if (code !== 0) throw new Error(`That exited with ${code}.`)
  return output
}
