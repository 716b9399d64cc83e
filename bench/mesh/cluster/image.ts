// Stands in for `docker build`: runs the COPY and pip lines of deploy/Dockerfile in folders, with no Node on the PATH.
import { execFileSync } from 'node:child_process'
import { cpSync, mkdirSync, readFileSync, symlinkSync } from 'node:fs'
import { join } from 'node:path'
import { scratchDir } from '../common.js'

export const instructions = (name: string): string[] =>
  [...readFileSync('deploy/Dockerfile', 'utf8').matchAll(RegExp(`^${name} (?:--mount\\S+ )?(.*)`, 'gm'))].map(
    ([, rest]) => rest,
  )

/** `image` becomes a virtual environment of the system's Python, which any user can run. */
export function buildImage(image: string): void {
  const dir = scratchDir()
  const [source, bin] = [join(dir, 'source'), join(dir, 'bin')]
  for (const words of instructions('COPY').map((line) => line.split(' '))) {
    const into = words.pop() as string
    for (const path of words) cpSync(path, join(source, into, into.endsWith('/') ? path : ''), { recursive: true })
  }
  mkdirSync(bin)
  for (const tool of ['sh', 'uname']) symlinkSync(`/bin/${tool}`, join(bin, tool))
  execFileSync('python3', ['-m', 'venv', join(dir, 'pip')])
  execFileSync('/usr/bin/python3', ['-m', 'venv', '--without-pip', image])
  const env = { ...process.env, PATH: `${bin}:${dir}/pip/bin`, PIP_PYTHON: join(image, 'bin/python'), PIP_QUIET: '1' }
  for (const line of instructions('RUN').filter((line) => line.startsWith('pip ')))
    execFileSync('sh', ['-c', line.replaceAll('/wheels', `${dir}/wheels`)], { cwd: source, env, stdio: 'inherit' })
}
